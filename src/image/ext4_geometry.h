// How large a file system must be for its content, and how a given size is divided up.
#pragma once
#include <cstdint>
#include <vector>

#include "image/units.h"

namespace lamella::image {

inline constexpr std::uint64_t kInodeBytes = 256;
inline constexpr std::uint64_t kBlocksPerGroup = 8 * kBlockBytes;
// Whatever the size, only these have a fixed use: a superblock and a block of descriptors.
inline constexpr std::uint64_t kFixedBlocksPerGroup = 2;
// The least that has room for a journal.
inline constexpr std::uint64_t kSmallestExt4Bytes = 8 * kMebibyte;

// What the content takes, the file system's own structures aside.
struct Ext4Demand {
  std::uint64_t blocks = 0;
  std::uint64_t inodes = 0;
};

struct BlockRun {
  std::uint64_t first = 0;
  std::uint64_t count = 0;
};

struct Ext4Geometry {
  std::uint64_t blocks = 0;
  std::uint64_t inodes = 0;
  std::uint64_t journal_blocks = 0;
  // Blocks that hold file content already, in rising order. None is one of a group's first
  // kFixedBlocksPerGroup; all other structures are laid out around them.
  std::vector<BlockRun> filled;
};

// For a disk of `bytes`. It has fewer inodes than the demand if the disk is too small for them.
Ext4Geometry geometry_for(std::uint64_t bytes, const Ext4Demand& demand);

// Whole MiB that are sure to hold the demand, and little more.
std::uint64_t tight_size(const Ext4Demand& demand);

// Whole GiB that leave a quarter of the demand free, and 1 GiB and 65,536 inodes besides.
std::uint64_t roomy_size(const Ext4Demand& demand);

}  // namespace lamella::image
