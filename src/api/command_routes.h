// run, start, exec, restore and doctor: what the `lamella` program does in a process of its own.
#pragma once
#include <span>

#include "api/routes.h"

namespace lamella::api {

std::span<const Route> command_routes();

}  // namespace lamella::api
