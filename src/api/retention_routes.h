#pragma once
#include <span>

#include "api/routes.h"

namespace lamella::api {

std::span<const Route> retention_routes();

}  // namespace lamella::api
