// Which memory a fork really freezes. Calls throw Error.
#pragma once
#include <sys/types.h>

#include "os/storage.h"

namespace lamella::library {

// Refuses regions that are not whole pages of private, readable mappings. It is quick enough for
// the pause.
void require_private(os::Buffers regions);

// Refuses regions that a child would lack, or see as zeros. Linux walks the page tables to tell, so
// this belongs after the pause.
// It looks at this process, or at a child as far as it may.
void require_inherited(os::Buffers regions, pid_t child = 0);

bool holds_userfaultfd();

}  // namespace lamella::library
