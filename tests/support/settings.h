// What the environment asks of a random test.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace lamella::test {

inline std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' ? std::stoull(text) : otherwise;
}

inline std::uint64_t first_seed() { return setting("LAMELLA_SEED", 1); }
inline std::uint64_t seed_count(std::uint64_t usual) { return setting("LAMELLA_SEEDS", usual); }
inline bool is_full_size() { return setting("LAMELLA_FULL_SIZE", 0) != 0; }

}  // namespace lamella::test
