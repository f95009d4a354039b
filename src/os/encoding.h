// Hexadecimal and percent encoding, and the byte order mark. None depends on the locale.
#pragma once
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lamella {

// Returns two lower-case digits for each byte.
std::string to_hex(std::span<const unsigned char> bytes);
std::string to_hex(std::string_view bytes);
// Returns nothing unless the text consists of pairs of hex digits.
std::optional<std::string> from_hex(std::string_view digits);

// Percent-encodes every byte except letters, digits, "-._~" and the characters of `kept`.
std::string url_encoded(std::string_view text, std::string_view kept = "");

// Some editors start a UTF-8 file with one.
std::string_view without_byte_order_mark(std::string_view text);

}  // namespace lamella
