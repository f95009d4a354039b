#include "os/encoding.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <charconv>
#include <locale>

namespace lamella {

std::string to_hex(std::span<const unsigned char> bytes) {
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

std::string to_hex(std::string_view bytes) {
  return to_hex(std::span{reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size()});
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

// curl_easy_escape cannot keep a path's slashes, and would make every command load libcurl.
std::string url_encoded(std::string_view text, std::string_view kept) {
  const std::string punctuation = fmt::format("-._~{}", kept);
  std::string encoded;
  for (const char c : text) {
    if (std::isalnum(c, std::locale::classic()) || punctuation.find(c) != std::string::npos) {
      encoded += c;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return encoded;
}

std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

}  // namespace lamella
