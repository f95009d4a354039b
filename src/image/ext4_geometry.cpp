#include "image/ext4_geometry.h"

#include <ext2fs/ext2fs.h>

#include <algorithm>

namespace lamella::image {
namespace {

constexpr std::uint64_t kBlocksPerInode = 4;
// The reserved inodes, lost+found and a few to spare.
constexpr std::uint64_t kOwnInodes = 32;
// A guest cycles through its whole journal, so all of it ends up taking space on the host.
constexpr std::uint64_t kLargestJournalBlocks = 128 * kMebibyte / kBlockBytes;

// An upper bound.
std::uint64_t overhead_blocks(const Ext4Geometry& geometry) {
  const std::uint64_t groups = divide_up(geometry.blocks, kBlocksPerGroup);
  const std::uint64_t table = divide_up(geometry.inodes * kInodeBytes, groups * kBlockBytes);
  // Two bitmaps, and at most a superblock and a block of descriptors.
  const std::uint64_t per_group = table + 4;
  // libext2fs drops a last group that holds little more than its own tables.
  const std::uint64_t dropped = groups > 1 ? per_group + 64 : 0;
  return geometry.journal_blocks + groups * per_group + dropped + 16;
}

}  // namespace

Ext4Geometry geometry_for(std::uint64_t bytes, const Ext4Demand& demand) {
  const std::uint64_t blocks = bytes / kBlockBytes;
  // The content may be all small files, so what is free gets inodes of its own.
  const std::uint64_t free_blocks = blocks - std::min(blocks, demand.blocks);
  const std::uint64_t wanted = std::max(blocks / kBlocksPerInode,
                                        demand.inodes + kOwnInodes + free_blocks / kBlocksPerInode);
  const auto journal = static_cast<std::uint64_t>(std::max(ext2fs_default_journal_size(blocks), 0));
  return {.blocks = blocks,
          .inodes = std::min(wanted, blocks),
          .journal_blocks = std::min(journal, kLargestJournalBlocks)};
}

std::uint64_t tight_size(const Ext4Demand& demand) {
  std::uint64_t bytes = kSmallestExt4Bytes;
  for (;;) {
    const std::uint64_t blocks = std::max(
        demand.blocks + overhead_blocks(geometry_for(bytes, demand)), demand.inodes + kOwnInodes);
    if (blocks * kBlockBytes <= bytes) return bytes;
    bytes = round_up(blocks * kBlockBytes, kMebibyte);
  }
}

std::uint64_t roomy_size(const Ext4Demand& demand) {
  const Ext4Demand padded{
      .blocks = demand.blocks + demand.blocks / 4 + kGibibyte / kBlockBytes,
      .inodes = demand.inodes + demand.inodes / 4 + kGibibyte / kBlockBytes / kBlocksPerInode};
  return std::min(round_up(tight_size(padded), kGibibyte), block::kLargestDiskBytes);
}

}  // namespace lamella::image
