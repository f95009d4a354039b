#pragma once
#include <span>

#include "api/routes.h"

namespace lamella::api {

std::span<const Route> tree_routes();

}  // namespace lamella::api
