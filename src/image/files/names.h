// File names from a guest: any bytes but NUL.
#pragma once
#include <optional>
#include <string>
#include <string_view>

#include "os/printable.h"

namespace lamella::image::files {

// One step down and no more: not empty, "." or "..", and without a slash or a NUL.
bool is_plain_name(std::string_view name);

// printable(), with each backslash doubled so that no two names look alike.
std::string shown(std::string_view bytes);

std::string to_hex(std::string_view bytes);
std::optional<std::string> from_hex(std::string_view digits);

}  // namespace lamella::image::files
