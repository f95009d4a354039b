#pragma once
#include <chrono>
#include <string_view>

namespace lamella {

// Reads "90", "1.5", "500ms", "30 s", "5m", "2h" or "7d". A bare number is seconds. Throws
// ErrorCode::invalid.
std::chrono::milliseconds parse_duration(std::string_view text);

}  // namespace lamella
