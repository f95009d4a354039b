#pragma once
#include <ext2fs/ext2fs.h>

#include <map>
#include <string>

#include "os/files.h"

namespace lamella::image {

// Reads an image file back with libext2fs's own reader. Throws Error.
class Ext4Reader {
 public:
  explicit Ext4Reader(const os::Path& image);
  Ext4Reader(const Ext4Reader&) = delete;
  Ext4Reader& operator=(const Ext4Reader&) = delete;
  ~Ext4Reader() { ext2fs_free(fs_); }

  ext2_filsys fs() const { return fs_; }
  // Does not follow a symlink at the end of the path.
  ext2_ino_t find(const std::string& path) const;
  ext2_inode_large inode(const std::string& path) const;
  // Of a file or a symlink.
  std::string content(const std::string& path) const;
  std::string content(const std::string& path, std::uint64_t at, std::size_t count) const;
  std::string xattr(const std::string& path, const std::string& name) const;
  // Without "." and "..".
  std::map<std::string, ext2_ino_t> list(const std::string& path) const;

 private:
  ext2_filsys fs_ = nullptr;
};

}  // namespace lamella::image
