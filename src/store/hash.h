#pragma once
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lamella::store {

// SHA-256.
using Hash = std::array<unsigned char, 32>;

Hash hash_of(std::string_view bytes);
std::string hex_of(const Hash& hash);

inline std::uint64_t prefix_of(const Hash& hash) {
  std::uint64_t prefix = 0;
  std::memcpy(&prefix, hash.data(), sizeof prefix);
  return prefix;
}

struct ByPrefix {
  std::size_t operator()(const Hash& hash) const noexcept { return prefix_of(hash); }
};

}  // namespace lamella::store
