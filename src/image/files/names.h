// File names from a guest: any bytes but NUL.
#pragma once
#include <optional>
#include <string>
#include <string_view>

namespace lamella::image::files {

// One step down and no more: not empty, "." or "..", and without a slash or a NUL.
bool is_plain_name(std::string_view name);
bool is_utf8(std::string_view bytes);

// For a terminal. Bytes that are not UTF-8, control characters and characters that reorder text
// become \xNN, and a backslash is doubled, so no two names look alike for those reasons.
std::string shown(std::string_view bytes);

std::string to_hex(std::string_view bytes);
std::optional<std::string> from_hex(std::string_view digits);

}  // namespace lamella::image::files
