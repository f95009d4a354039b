#pragma once
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <sstream>

#include "os/helper_program.h"

namespace lamella::image {

// Some bytes of a disk.
struct Region {
  std::uint64_t at = 0;
  std::uint64_t bytes = 0;
};

// In the four entries of an MBR.
inline constexpr std::array<std::size_t, 4> kPartitionTypesAt{450, 466, 482, 498};

// Partitioning leaves the superblock of an earlier file system where it was, so ask this too.
inline bool is_partitioned(std::span<const char, 512> first_sector) {
  bool has_partition = false;
  for (const std::size_t at : kPartitionTypesAt)
    has_partition = has_partition || first_sector[at] != 0;
  return has_partition && first_sector[510] == '\x55' && first_sector[511] == '\xaa';
}

// Given one of these verbs as its only argument, the parser works on the disk that is its
// descriptor 3. It prints the root partition's offset and size in bytes, or why it failed.
inline constexpr const char* kParserProgram = "lamella-files";
inline constexpr const char* kFindRoot = "find-root";
inline constexpr const char* kGrowRoot = "grow-root";
// One of its exit statuses.
inline constexpr int kTableIsDamaged = 2;

// Returns the parser's answer, unless it has failed or names a place that is not on the disk.
inline std::optional<Region> region_in(const os::HelperResult& result, std::uint64_t disk_bytes) {
  Region region;
  std::istringstream words{result.said};
  if (result.status != 0 || !(words >> region.at >> region.bytes) || region.at > disk_bytes ||
      region.bytes > disk_bytes - region.at) {
    return std::nullopt;
  }
  return region;
}

}  // namespace lamella::image
