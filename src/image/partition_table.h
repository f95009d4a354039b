#pragma once
#include <array>
#include <cstddef>
#include <span>

namespace lamella::image {

// Partitioning leaves the superblock of an earlier file system where it was, so ask this too.
inline bool is_partitioned(std::span<const char, 512> first_sector) {
  constexpr std::array<std::size_t, 4> kTypes{450, 466, 482, 498};
  bool has_partition = false;
  for (const std::size_t at : kTypes) has_partition = has_partition || first_sector[at] != 0;
  return has_partition && first_sector[510] == '\x55' && first_sector[511] == '\xaa';
}

}  // namespace lamella::image
