#pragma once
#include <span>

#include "api/routes.h"

namespace lamella::api {

std::span<const Route> job_routes();

}  // namespace lamella::api
