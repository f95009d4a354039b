#include "image/files/names.h"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <charconv>
#include <climits>

namespace lamella::image::files {
namespace {

struct Character {
  char32_t code = 0;
  // 0 if the text does not start with well-formed UTF-8.
  std::size_t length = 0;
};

Character first_character(std::string_view text) {
  constexpr std::array<char32_t, 5> kLeastCode{0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return {lead, 1};
  if (length == 1 || length > 4 || length > text.size()) return {};
  char32_t code = lead & (0x7fU >> length);
  for (const unsigned char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    code = code << 6 | (next & 0x3f);
  }
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kLeastCode.at(length) || code > 0x10ffff || surrogate) return {};
  return {code, length};
}

// C0 and C1 controls, line separators, and the overrides and isolates of text direction.
bool steers_terminal(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

bool is_plain_name(std::string_view name) {
  return !name.empty() && name.size() <= NAME_MAX && name != "." && name != ".." &&
         name.find('/') == std::string_view::npos && name.find('\0') == std::string_view::npos;
}

bool is_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::size_t length = first_character(bytes).length;
    if (length == 0) return false;
    bytes.remove_prefix(length);
  }
  return true;
}

std::string shown(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const auto [code, length] = first_character(bytes);
    if (length == 0 || steers_terminal(code)) {
      text += "\\x" + to_hex(bytes.substr(0, 1));
      bytes.remove_prefix(1);
    } else {
      text += code == '\\' ? "\\\\" : bytes.substr(0, length);
      bytes.remove_prefix(length);
    }
  }
  return text;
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
