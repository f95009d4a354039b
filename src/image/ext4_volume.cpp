#include "image/ext4_volume.h"

#include <algorithm>
#include <mutex>
#include <random>

#include "image/entry.h"

namespace lamella::image {
namespace {

// These are mke2fs's defaults for ext4, with meta_bg in place of resize_inode. It spreads the group
// descriptors out instead of copying all of them to every backup, which keeps a 1 TiB file system
// to a few MiB, and lets it grow to any size without moving anything.
ext2_super_block parameters_for(const Ext4Geometry& geometry) {
  ext2_super_block super{};
  super.s_rev_level = EXT2_DYNAMIC_REV;
  super.s_feature_compat = EXT2_FEATURE_COMPAT_EXT_ATTR | EXT2_FEATURE_COMPAT_DIR_INDEX;
  super.s_feature_incompat = EXT2_FEATURE_INCOMPAT_FILETYPE | EXT2_FEATURE_INCOMPAT_META_BG |
                             EXT3_FEATURE_INCOMPAT_EXTENTS | EXT4_FEATURE_INCOMPAT_64BIT |
                             EXT4_FEATURE_INCOMPAT_FLEX_BG;
  super.s_feature_ro_compat =
      EXT2_FEATURE_RO_COMPAT_SPARSE_SUPER | EXT2_FEATURE_RO_COMPAT_LARGE_FILE |
      EXT4_FEATURE_RO_COMPAT_HUGE_FILE | EXT4_FEATURE_RO_COMPAT_DIR_NLINK |
      EXT4_FEATURE_RO_COMPAT_EXTRA_ISIZE | EXT4_FEATURE_RO_COMPAT_METADATA_CSUM;
  super.s_log_block_size = 2;  // 1024 << 2.
  super.s_log_groups_per_flex = 4;
  super.s_inode_size = kInodeBytes;
  super.s_inodes_count = static_cast<std::uint32_t>(geometry.inodes);
  super.s_max_mnt_count = -1;
  super.s_default_mount_opts = EXT2_DEFM_XATTR_USER | EXT2_DEFM_ACL;
  super.s_flags = EXT2_FLAGS_UNSIGNED_HASH;
  ext2fs_blocks_count_set(&super, geometry.blocks);
  return super;
}

const char* describe(errcode_t result) {
  static std::once_flag registered;
  std::call_once(registered, initialize_ext2_error_table);
  return error_message(result);
}

}  // namespace

Ext4Volume::Ext4Volume(Target& target, const Ext4Geometry& geometry, std::uint64_t identity)
    : channel_(target) {
  ext2_super_block parameters = parameters_for(geometry);
  ext2_filsys opened = nullptr;
  check(
      ext2fs_initialize("image", EXT2_FLAG_64BITS, &parameters, TargetChannel::manager(), &opened));
  fs_.reset(opened);
  channel_.serve(fs_->io);
  fs_->priv_data = this;
  fs_->super->s_flags = parameters.s_flags;  // The library adds the sign of this CPU's char.

  set_identity(identity);
  std::uint64_t journal_goal = 0;
  if (geometry.filled.empty()) {
    check(ext2fs_allocate_tables(fs()));
  } else {
    journal_goal = place_tables_around(geometry.filled);
  }
  mark_tables_zeroed();
  reserve_inodes();
  // "Lazy" leaves the journal as it is, which is zeros.
  check(ext2fs_add_journal_inode2(fs(), static_cast<blk_t>(geometry.journal_blocks), journal_goal,
                                  EXT2_MKJOURNAL_LAZYINIT | EXT2_MKJOURNAL_NO_MNT_CHECK));
  ext2fs_set_alloc_block_callback(fs(), find_block_for_library, nullptr);
}

void Ext4Volume::check(errcode_t result) const {
  channel_.rethrow_failure();
  if (result == EXT2_ET_BLOCK_ALLOC_FAIL) throw OutOfRoom("the file system is out of space");
  if (result != 0) fail(ErrorCode::failed, "cannot write the file system: {}", describe(result));
}

BlockRun Ext4Volume::allocate_blocks(std::uint64_t wanted) {
  blk64_t first = 0;
  blk64_t count = 0;
  if (ext2fs_free_blocks_count(fs_->super) == 0) check(EXT2_ET_BLOCK_ALLOC_FAIL);
  check(ext2fs_new_range(fs(), 0, next_block_, wanted, fs_->block_map, &first, &count));
  ext2fs_block_alloc_stats_range(fs(), first, static_cast<blk_t>(count), +1);
  next_block_ = first + count;
  return {first, count};
}

ext2_ino_t Ext4Volume::allocate_inode(bool for_directory) {
  if (next_inode_ > fs_->super->s_inodes_count) throw OutOfRoom("the file system is out of inodes");
  const auto number = static_cast<ext2_ino_t>(next_inode_++);
  ext2fs_inode_alloc_stats2(fs(), number, +1, for_directory ? 1 : 0);
  // The kernel, too, has a block bitmap for every group that has an inode in use.
  ext2fs_clear_block_uninit(fs(), ext2fs_group_of_ino(fs(), number));
  return number;
}

void Ext4Volume::finish() {
  check(ext2fs_flush(fs()));
  channel_.flush();
}

// The library takes blocks for extent trees and xattrs by itself, and marks them as used.
errcode_t Ext4Volume::find_block_for_library(ext2_filsys fs, blk64_t /*goal*/,
                                             blk64_t* found) noexcept {
  auto& self = *static_cast<Ext4Volume*>(fs->priv_data);
  const errcode_t result = ext2fs_new_block2(fs, self.next_block_, fs->block_map, found);
  if (result == 0) self.next_block_ = *found + 1;
  return result;
}

// Replaces all that would otherwise come from the clock or from chance.
void Ext4Volume::set_identity(std::uint64_t identity) {
  ext2_super_block& super = *fs_->super;
  fs_->now = kFixedTime;
  super.s_mkfs_time = kFixedTime;
  super.s_lastcheck = kFixedTime;

  std::mt19937_64 random{identity};
  for (auto& byte : super.s_uuid) byte = static_cast<std::uint8_t>(random());
  super.s_uuid[6] = (super.s_uuid[6] & 0x0f) | 0x40;  // The version and variant of a random UUID.
  super.s_uuid[8] = (super.s_uuid[8] & 0x3f) | 0x80;
  for (auto& word : super.s_hash_seed) word = static_cast<std::uint32_t>(random());
  super.s_def_hash_version = EXT2_HASH_HALF_MD4;
  super.s_checksum_type = EXT2_CRC32C_CHKSUM;
  ext2fs_init_csum_seed(fs());
}

// The library looks for room only near a group, and content may have taken all of that. Returns
// the first block after the content.
std::uint64_t Ext4Volume::place_tables_around(std::span<const BlockRun> filled) {
  const blk64_t content_end = filled.back().first + filled.back().count;
  const blk64_t end = ext2fs_blocks_count(fs_->super);
  if (content_end >= end) check(EXT2_ET_BLOCK_ALLOC_FAIL);
  for (const auto& [first, count] : filled) {
    ext2fs_block_alloc_stats_range(fs(), first, static_cast<blk_t>(count), +1);
  }
  blk64_t goal = content_end;
  const auto take = [&](blk_t count) {
    blk64_t first = 0;
    if (ext2fs_get_free_blocks2(fs(), goal, end, static_cast<int>(count), nullptr, &first) != 0) {
      check(ext2fs_get_free_blocks2(fs(), 0, end, static_cast<int>(count), nullptr, &first));
    }
    ext2fs_block_alloc_stats_range(fs(), first, count, +1);
    goal = first + count;
    return first;
  };
  const dgrp_t together = 1U << fs_->super->s_log_groups_per_flex;
  for (dgrp_t first = 0; first < fs_->group_desc_count; first += together) {
    const dgrp_t last = std::min(first + together, fs_->group_desc_count);
    goal = std::max(goal, ext2fs_group_first_block2(fs(), first));
    for (dgrp_t at = first; at < last; ++at) ext2fs_block_bitmap_loc_set(fs(), at, take(1));
    for (dgrp_t at = first; at < last; ++at) ext2fs_inode_bitmap_loc_set(fs(), at, take(1));
    for (dgrp_t at = first; at < last; ++at) {
      ext2fs_inode_table_loc_set(fs(), at, take(fs_->inode_blocks_per_group));
    }
  }
  return content_end;
}

void Ext4Volume::mark_tables_zeroed() {
  // Without this mark, every guest would spend its first minutes writing zeros over the holes.
  for (dgrp_t group = 0; group < fs_->group_desc_count; ++group) {
    ext2fs_bg_flags_set(fs(), group, EXT2_BG_INODE_ZEROED);
    ext2fs_group_desc_csum_set(fs(), group);
  }
}

void Ext4Volume::reserve_inodes() {
  for (ext2_ino_t number = 1; number < EXT2_GOOD_OLD_FIRST_INO; ++number) {
    ext2fs_inode_alloc_stats2(fs(), number, +1, number == EXT2_ROOT_INO ? 1 : 0);
    ext2_inode blank{};
    check(ext2fs_write_inode(fs(), number, &blank));  // Even a blank one needs its checksum.
  }
}

}  // namespace lamella::image
