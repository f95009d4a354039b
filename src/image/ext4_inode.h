#pragma once
#include <array>
#include <vector>

#include "image/entry.h"
#include "image/ext4_volume.h"

namespace lamella::image {

// One inode while it is being made or changed. Nothing is sure to be stored before save().
class Ext4Inode {
 public:
  // A new inode with one link. `type` is S_IFREG or the like.
  Ext4Inode(Ext4Volume& volume, ext2_ino_t number, std::uint32_t type,
            const Attributes& attributes);
  // One that was saved before.
  Ext4Inode(Ext4Volume& volume, ext2_ino_t number);

  ext2_inode& fields() noexcept { return *EXT2_INODE(&raw_.fields); }

  // Gives blocks to an inode that has none. Blocks of zeros become holes.
  void write_content(std::uint64_t size, const Content& content);
  void write_content(std::span<const std::byte> bytes);
  void adopt_content(std::uint64_t size, std::span<const FileExtent> extents);
  void set_link_target(std::string_view target);
  void set_device(dev_t device);

  void save();
  // For a new inode, as the last step.
  void save_with_xattrs(const Attributes& attributes);

 private:
  void append_data(std::uint64_t index, std::span<const std::byte> blocks);
  void build_extent_tree();

  struct Raw {
    ext2_inode_large fields;
    std::array<std::byte, kInodeBytes - sizeof(ext2_inode_large)> xattrs;
  };

  Ext4Volume& volume_;
  ext2_ino_t number_;
  Raw raw_{};
  std::vector<ext2fs_extent> extents_;
};

}  // namespace lamella::image
