#pragma once
#include <fmt/core.h>

#include <string>
#include <string_view>

namespace lamella::image {

// A file name for a one-line message: it can neither break the line nor drive the terminal.
inline std::string printable(std::string_view name) {
  std::string text;
  for (const char letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < 0x20 || byte == 0x7f) {
      text += fmt::format("\\x{:02x}", byte);
    } else {
      text += letter;
    }
  }
  return text;
}

}  // namespace lamella::image
