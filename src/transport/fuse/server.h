#pragma once
#include <memory>

#include "transport/server.h"

namespace lamella::transport {

// The most that one request carries. Mount with this as max_read.
inline constexpr std::size_t kLargestFuseTransfer = std::size_t{256} * 1024;

// Serves the device as the root of a FUSE mount, which is one regular file. The endpoint's listener
// is the mount's /dev/fuse descriptor, and its clients are the file's open handles. They outlive a
// server: the next one that gets the same descriptor and state file carries on with them.
std::unique_ptr<Server> make_fuse_server(const Endpoint& endpoint);

}  // namespace lamella::transport
