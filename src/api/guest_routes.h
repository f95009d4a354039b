// Guests and their checkpoints.
#pragma once
#include <span>
#include <string>

#include "api/routes.h"

namespace lamella::api {

std::span<const Route> guest_routes();

Json guests_json(host::Host& host);
// Each is null where there is none.
Json guest_json(host::Host& host, const std::string& disk);
Json memory_json(host::Host& host, const std::string& ref);

// The answer of a fork or a rollback, which says so if it left the memory of `ref` out.
Json noting_memory(host::Host& host, const std::string& ref, Json answer);

}  // namespace lamella::api
