#pragma once
#include <cstdint>
#include <string>
#include <string_view>

namespace lamella {

// Reads "10G", "10GiB", "10gb", "1.5 GB" or plain bytes, all in powers of 1024. A fraction of a
// byte rounds up. Throws ErrorCode::invalid.
std::uint64_t parse_size(std::string_view text);

// "512 B", "1.5 GiB", "100 GiB".
std::string format_size(std::uint64_t bytes);

}  // namespace lamella
