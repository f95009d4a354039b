#pragma once
#include <map>
#include <string>

#include "image/ext4_volume.h"

namespace lamella::image {

// A directory's names, kept in memory until all are known. The library's ext2fs_link would search
// the whole directory for each new one, and would leave a large directory without an index.
struct Ext4Directory {
  struct Child {
    ext2_ino_t inode;
    std::uint8_t file_type;  // EXT2_FT_DIR or the like.
  };

  ext2_ino_t parent = 0;
  std::map<std::string, Child> children;
};

// Gives the saved inode `number` its blocks and link count. Past one block it gets a hash index.
void write_directory(Ext4Volume& volume, ext2_ino_t number, const Ext4Directory& directory);

}  // namespace lamella::image
