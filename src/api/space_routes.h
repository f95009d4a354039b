// flatten, du, gc, verify and purge.
#pragma once
#include <span>

#include "api/routes.h"

namespace lamella::api {

std::span<const Route> space_routes();

}  // namespace lamella::api
