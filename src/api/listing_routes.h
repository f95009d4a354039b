#pragma once
#include <span>

#include "api/routes.h"
#include "host/queries.h"

namespace lamella::api {

std::span<const Route> listing_routes();

Json summary_json(const host::Summary& summary);

}  // namespace lamella::api
