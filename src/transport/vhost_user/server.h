#pragma once
#include <memory>

#include "transport/server.h"

namespace lamella::transport {

// Serves the device as a vhost-user-blk back end: to one front end at a time, or to several if it
// is read-only. Throws Error.
std::unique_ptr<Server> make_vhost_user_server(const Endpoint& endpoint);

}  // namespace lamella::transport
