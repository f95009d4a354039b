#pragma once
#include <ext2fs/ext2fs.h>

#include <memory>

#include "image/ext4_geometry.h"
#include "image/target_channel.h"

namespace lamella::image {

// The time of everything that the source does not date: the start of 2000.
inline constexpr std::time_t kFixedTime = 946'684'800;

// A new ext4 while it is open in libext2fs: its format, and its free blocks and inodes.
// Both are handed out in order from a cursor, so no search passes over what is already taken.
class Ext4Volume {
 public:
  // Formats a target that is all zeros but for the filled blocks. The root's inode is reserved, but
  // not yet written.
  Ext4Volume(Target& target, const Ext4Geometry& geometry, std::uint64_t identity);
  Ext4Volume(const Ext4Volume&) = delete;
  Ext4Volume& operator=(const Ext4Volume&) = delete;

  ext2_filsys fs() const noexcept { return fs_.get(); }
  // Takes the result of every library call. Throws what the target threw, if anything.
  void check(errcode_t result) const;

  // At least one block, and at most `wanted`.
  BlockRun allocate_blocks(std::uint64_t wanted);
  ext2_ino_t allocate_inode(bool for_directory);

  void write_blocks(std::uint64_t first, std::span<const std::byte> in) {
    channel_.write_through(first, in);
  }
  // Writes all that is still held in memory.
  void finish();

 private:
  struct Free {
    void operator()(ext2_filsys fs) const noexcept { ext2fs_free(fs); }
  };

  static errcode_t find_block_for_library(ext2_filsys fs, blk64_t goal, blk64_t* found) noexcept;
  void set_identity(std::uint64_t identity);
  std::uint64_t place_tables_around(std::span<const BlockRun> filled);
  void mark_tables_zeroed();
  void reserve_inodes();

  TargetChannel channel_;
  std::unique_ptr<struct_ext2_filsys, Free> fs_;
  std::uint64_t next_block_ = 0;
  std::uint64_t next_inode_ = EXT2_GOOD_OLD_FIRST_INO;
};

}  // namespace lamella::image
