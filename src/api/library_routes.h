// What liblamella asks of the daemon, beyond what the commands do.
#pragma once
#include <span>

#include "api/routes.h"

namespace lamella::api {

std::span<const Route> library_routes();

}  // namespace lamella::api
