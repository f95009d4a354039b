#pragma once
#include <functional>

#include "image/growth/scratch_copy.h"
#include "os/helper_program.h"

namespace lamella::image {

// Where the program finds the scratch copy.
inline constexpr const char* kScratchPath = "/proc/self/fd/3";

// Runs a program on a scratch copy, and loads each part of the copy just before the program uses
// it. That needs no privilege and no FUSE: a seccomp filter stops the program at each read and
// write. Where seccomp cannot do this, all of the copy is loaded first. `meanwhile` is called
// often; if it throws, the program is killed. Throws Error.
os::HelperResult run_on_scratch_copy(os::Command command, ScratchCopy& copy,
                                     const std::function<void()>& meanwhile);

}  // namespace lamella::image
