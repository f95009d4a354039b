#pragma once
#include <memory>

#include "transport/server.h"

namespace lamella::transport {

// Serves fixed newstyle NBD under any export name. Throws Error.
std::unique_ptr<Server> make_nbd_server(const Endpoint& endpoint);

}  // namespace lamella::transport
