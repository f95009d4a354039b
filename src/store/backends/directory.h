#pragma once
#include <memory>

#include "os/files.h"
#include "store/backend.h"

namespace lamella::store::backends {

// One file for each object, under an absolute path that several hosts may share.
//
// Only a put of "format" with Condition::absent creates the store. Until this back end has seen
// one, "format" is missing. Every other call on a missing store waits and is Unavailable, so an
// unmounted share never passes for an empty store.
std::unique_ptr<Backend> open_directory(const os::Path& path);

}  // namespace lamella::store::backends
