#include "image/files/parser/editor.h"

#include <sys/sysmacros.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "image/files/parser/file_data.h"
#include "os/error.h"
#include "os/on_exit.h"

namespace lamella::image::files {
namespace {

// "." and ".." at the start of a directory.
constexpr std::size_t kDotBytes = 12;

int entry_type_of(mode_t type) {
  const std::map<mode_t, int> types{{S_IFREG, EXT2_FT_REG_FILE}, {S_IFDIR, EXT2_FT_DIR},
                                    {S_IFLNK, EXT2_FT_SYMLINK},  {S_IFCHR, EXT2_FT_CHRDEV},
                                    {S_IFBLK, EXT2_FT_BLKDEV},   {S_IFIFO, EXT2_FT_FIFO},
                                    {S_IFSOCK, EXT2_FT_SOCK}};
  return types.at(type);
}

// The library would not keep up the books that these features need.
bool can_be_changed(ext2_super_block* super) {
  return ext2fs_has_feature_extents(super) != 0 && ext2fs_has_feature_quota(super) == 0 &&
         ext2fs_has_feature_bigalloc(super) == 0 && ext2fs_has_feature_casefold(super) == 0 &&
         ext2fs_has_feature_ea_inode(super) == 0 && ext2fs_has_feature_readonly(super) == 0 &&
         ext2fs_has_feature_shared_blocks(super) == 0 &&
         (super->s_feature_ro_compat & ~EXT2_LIB_FEATURE_RO_COMPAT_SUPP) == 0;
}

// The root of a hash index whose one leaf is block 1, after the "." and ".." of `first`.
std::string index_root(ext2_filsys fs, const std::string& first) {
  std::string root = first.substr(0, 2 * kDotBytes);
  root.resize(first.size());
  auto* parent = reinterpret_cast<ext2_dir_entry*>(root.data() + kDotBytes);
  ext2fs_set_rec_len(fs, fs->blocksize - kDotBytes, parent);

  struct Index {
    ext2_dx_root_info info;
    ext2_dx_countlimit entries;
    std::uint32_t first_leaf;
  } index{{.hash_version = fs->super->s_def_hash_version, .info_length = sizeof index.info}, {}, 1};
  const std::size_t tail =
      ext2fs_has_feature_metadata_csum(fs->super) != 0 ? sizeof(ext2_dx_tail) : 0;
  const std::size_t room = root.size() - 2 * kDotBytes - sizeof index.info - tail;
  index.entries = {.limit = static_cast<std::uint16_t>(room / sizeof(ext2_dx_entry)), .count = 1};
  std::memcpy(root.data() + 2 * kDotBytes, &index, sizeof index);
  return root;
}

}  // namespace

Editor::Editor(FileSystem& files) : files_(files), fs_(files.fs()) {
  if (!can_be_changed(fs_->super)) {
    fail(ErrorCode::unsupported,
         "the file system in '{}' lacks extents, or has a feature such as quota, bigalloc or "
         "casefold; copy through a guest",
         files.view().name());
  }
  if ((fs_->super->s_state & EXT2_ERROR_FS) != 0) {
    files.view().fail_as_damaged("its kernel has recorded errors");
  }
  // Without a journal to replay, such a file system may use blocks that its bitmaps call free.
  if ((fs_->super->s_state & EXT2_VALID_FS) == 0) {
    fail(ErrorCode::damaged,
         "the file system in '{}' was not unmounted cleanly; check it with e2fsck on 'lamella "
         "attach --file'",
         files.view().name());
  }
  fs_->flags |= EXT2_FLAG_RW | EXT2_FLAG_MASTER_SB_ONLY;
  fs_->default_bitmap_type = EXT2FS_BMAP64_RBTREE;
  files.check(ext2fs_check_desc(fs_));
  files.check(ext2fs_read_bitmaps(fs_));
}

ext2_ino_t Editor::create(ext2_ino_t parent, const Entry& entry, const Owner& owner) {
  const Entry::Facts& facts = entry.facts;
  ext2_ino_t number = 0;
  files_.check(ext2fs_new_inode(fs_, parent, static_cast<int>(facts.mode), nullptr, &number));
  if (S_ISDIR(facts.mode)) {
    create_directory(parent, number);
  } else if (S_ISLNK(facts.mode)) {
    files_.check(ext2fs_symlink(fs_, parent, number, nullptr, entry.link_target.c_str()));
  } else {
    create_leaf(number, facts);
  }
  Node node = files_.node(number);
  node.raw.i_mode = static_cast<std::uint16_t>(facts.mode);
  node.raw.i_uid = static_cast<std::uint16_t>(owner.uid);
  node.raw.i_gid = static_cast<std::uint16_t>(owner.gid);
  ext2fs_set_i_uid_high(node.raw, owner.uid >> 16);
  ext2fs_set_i_gid_high(node.raw, owner.gid >> 16);
  save(node);
  set_modified(number, facts.modified);
  return number;
}

// A count of 1 stands for more subdirectories than can be counted.
void Editor::create_directory(ext2_ino_t parent, ext2_ino_t number) {
  const unsigned links = files_.node(parent).raw.i_links_count;
  files_.check(ext2fs_mkdir(fs_, parent, number, nullptr));
  if (links == 1 || links >= EXT2_LINK_MAX) {
    Node node = files_.node(parent);
    node.raw.i_links_count = 1;
    save(node);
  }
}

void Editor::create_leaf(ext2_ino_t number, const Entry::Facts& facts) {
  ext2_inode inode{.i_mode = static_cast<std::uint16_t>(facts.mode), .i_links_count = 1};
  if (S_ISREG(facts.mode)) {
    files_.check(ext2fs_inode_size_set(fs_, &inode, static_cast<ext2_off64_t>(facts.size)));
    ext2_extent_handle_t tree = nullptr;  // Opening it makes an empty one.
    files_.check(ext2fs_extent_open2(fs_, number, &inode, &tree));
    ext2fs_extent_free(tree);
  } else if (S_ISCHR(facts.mode) || S_ISBLK(facts.mode)) {
    const std::uint32_t high = major(facts.device);
    const std::uint32_t low = minor(facts.device);
    inode.i_block[high < 256 && low < 256 ? 0 : 1] = (low & 0xff) | high << 8 | (low >> 8) << 20;
  }
  files_.check(ext2fs_write_new_inode(fs_, number, &inode));
  ext2fs_inode_alloc_stats2(fs_, number, +1, 0);
}

void Editor::append(ext2_ino_t number, std::uint64_t first_block, std::string_view blocks) {
  while (!blocks.empty()) {
    blk64_t place = 0;
    blk64_t count = 0;
    files_.check(ext2fs_new_range(fs_, 0, next_block_, blocks.size() / fs_->blocksize, nullptr,
                                  &place, &count));
    ext2fs_block_alloc_stats_range(fs_, place, static_cast<blk_t>(count), +1);
    next_block_ = place + count;
    files_.view().send_blocks(place, blocks.substr(0, count * fs_->blocksize));
    blocks.remove_prefix(count * fs_->blocksize);

    Node node = files_.node(number);
    files_.check(ext2fs_iblk_add_blocks(fs_, node.fields(), count));
    save(node);
    ext2_extent_handle_t tree = nullptr;
    files_.check(ext2fs_extent_open(fs_, number, &tree));
    const OnExit close{[&] { ext2fs_extent_free(tree); }};
    ext2fs_extent added{.e_pblk = place, .e_lblk = first_block, .e_len = static_cast<__u32>(count)};
    ext2fs_extent last{};
    const bool has_last = ext2fs_extent_get(tree, EXT2_EXTENT_LAST_LEAF, &last) == 0;
    if (has_last && last.e_lblk + last.e_len == first_block && last.e_pblk + last.e_len == place &&
        last.e_len + count <= EXT_INIT_MAX_LEN) {
      last.e_len += added.e_len;
      files_.check(ext2fs_extent_replace(tree, 0, &last));
    } else {
      files_.check(ext2fs_extent_insert(tree, EXT2_EXTENT_INSERT_AFTER, &added));
    }
    files_.check(ext2fs_extent_fix_parents(tree));
    first_block += count;
  }
}

void Editor::link(ext2_ino_t directory, const std::string& name, ext2_ino_t number) {
  const int type = entry_type_of(files_.node(number).type());
  const auto attempt = [&] { return ext2fs_link(fs_, directory, name.c_str(), number, type); };
  errcode_t result = attempt();
  // Twice, since an inline directory grows first to one block, which its names may fill.
  for (int growths = 0; growths < 2 && result == EXT2_ET_DIR_NO_SPACE; ++growths) {
    grow_directory(directory);
    result = attempt();
  }
  files_.check(result);
}

// Like the kernel, give a directory an index when it outgrows its first block. The library keeps an
// index up but starts none, and without one each new name would cost a search of all the others.
void Editor::grow_directory(ext2_ino_t number) {
  const bool had_one_block = files_.node(number).size() == fs_->blocksize;
  files_.check(ext2fs_expand_dir(fs_, number));
  if (!had_one_block || ext2fs_has_feature_dir_index(fs_->super) == 0) return;

  Node node = files_.node(number);
  std::array<blk64_t, 2> places{};
  for (blk64_t index = 0; index < places.size(); ++index) {
    files_.check(
        ext2fs_bmap2(fs_, number, node.fields(), nullptr, 0, index, nullptr, &places.at(index)));
  }
  std::string leaf(fs_->blocksize, '\0');
  files_.check(ext2fs_read_dir_block4(fs_, places[0], leaf.data(), 0, number));
  auto* self = reinterpret_cast<ext2_dir_entry*>(leaf.data());
  if (self->rec_len != kDotBytes) return;
  std::string root = index_root(fs_, leaf);
  self->inode = reinterpret_cast<ext2_dir_entry*>(leaf.data() + kDotBytes)->inode = 0;

  node.raw.i_flags |= EXT2_INDEX_FL;
  save(node);
  files_.check(ext2fs_write_dir_block4(fs_, places[0], root.data(), 0, number));
  files_.check(ext2fs_write_dir_block4(fs_, places[1], leaf.data(), 0, number));
}

void Editor::count_another_link(ext2_ino_t number) {
  Node node = files_.node(number);
  if (++node.raw.i_links_count > EXT2_LINK_MAX) {
    fail(ErrorCode::invalid,
         "an ext4 file has at most 65,000 hard links; replace some with copies");
  }
  save(node);
}

void Editor::unlink(ext2_ino_t directory, const std::string& name, Node node) {
  files_.check(ext2fs_unlink(fs_, directory, name.c_str(), node.number, 0));
  if (--node.raw.i_links_count == 0) {
    files_.check(ext2fs_free_ext_attr(fs_, node.number, &node.raw));
    if (ext2fs_inode_has_valid_blocks2(fs_, node.fields()) != 0) {
      files_.check(ext2fs_punch(fs_, node.number, node.fields(), nullptr, 0, ~blk64_t{0}));
    }
    node.raw.i_dtime = static_cast<std::uint32_t>(std::time(nullptr));
    ext2fs_inode_alloc_stats2(fs_, node.number, -1, 0);
  }
  save(node);
}

void Editor::set_modified(ext2_ino_t number, const timespec& time) {
  constexpr std::int64_t kEarliest = std::numeric_limits<std::int32_t>::min();
  Node node = files_.node(number);
  const std::int64_t span = std::int64_t{1} << (node.has_fine_times() ? 34 : 32);
  const std::int64_t seconds =
      std::clamp<std::int64_t>(time.tv_sec, kEarliest, kEarliest + span - 1);
  node.raw.i_mtime = static_cast<std::uint32_t>(seconds);
  if (node.has_fine_times()) {
    node.raw.i_mtime_extra =
        static_cast<std::uint32_t>(time.tv_nsec << 2 | (seconds - kEarliest) >> 32);
  }
  save(node);
}

// A kernel keeps the totals in the superblock right only when it unmounts.
void Editor::commit() {
  blk64_t free_blocks = 0;
  fs_->super->s_free_inodes_count = 0;
  for (dgrp_t group = 0; group < fs_->group_desc_count; ++group) {
    free_blocks += ext2fs_bg_free_blocks_count(fs_, group);
    fs_->super->s_free_inodes_count += ext2fs_bg_free_inodes_count(fs_, group);
  }
  ext2fs_free_blocks_count_set(fs_->super, free_blocks);
  ext2fs_clear_feature_journal_needs_recovery(fs_->super);
  ext2fs_mark_super_dirty(fs_);
  files_.check(ext2fs_flush(fs_));
  files_.view().send_patches();
}

void Editor::save(const Node& node) {
  files_.check(ext2fs_write_inode_full(fs_, node.number, node.fields(), sizeof node.raw));
}

}  // namespace lamella::image::files
