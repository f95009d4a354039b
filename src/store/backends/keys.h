// The rules for keys that store/backend.h states.
#pragma once
#include <cstdint>
#include <string>
#include <string_view>

namespace lamella::store::backends {

bool is_key(std::string_view text);
// These throw ErrorCode::invalid.
void check_key(const std::string& key);
void check_prefix(const std::string& prefix);

[[noreturn]] void fail_oversized(const std::string& place, std::uint64_t max_bytes);

}  // namespace lamella::store::backends
