#include "image/files/names.h"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <climits>

namespace lamella::image::files {

bool is_plain_name(std::string_view name) {
  return !name.empty() && name.size() <= NAME_MAX && name != "." && name != ".." &&
         name.find('/') == std::string_view::npos && name.find('\0') == std::string_view::npos;
}

std::string shown(std::string_view bytes) {
  std::string doubled;
  for (const char byte : bytes) doubled.append(byte == '\\' ? 2 : 1, byte);
  return printable(doubled);
}

std::string to_hex(std::string_view bytes) {
  std::string digits;
  for (const unsigned char byte : bytes) digits += fmt::format("{:02x}", byte);
  return digits;
}

std::optional<std::string> from_hex(std::string_view digits) {
  std::string bytes;
  for (; digits.size() >= 2; digits.remove_prefix(2)) {
    unsigned char byte = 0;
    const std::array pair{digits[0], digits[1]};
    if (std::from_chars(pair.begin(), pair.end(), byte, 16).ptr != pair.end()) break;
    bytes += static_cast<char>(byte);
  }
  return digits.empty() ? std::optional{bytes} : std::nullopt;
}

}  // namespace lamella::image::files
