#include "unit/image/ext4_reader.h"

#include "os/error.h"
#include "os/on_exit.h"

namespace lamella::image {
namespace {

void require(errcode_t result, const std::string& subject) {
  if (result != 0) fail(ErrorCode::failed, "libext2fs error {} on {}", result, subject);
}

}  // namespace

Ext4Reader::Ext4Reader(const os::Path& image) {
  require(ext2fs_open(image.c_str(), EXT2_FLAG_64BITS, 0, 0, unix_io_manager, &fs_), image);
}

ext2_ino_t Ext4Reader::find(const std::string& path) const {
  ext2_ino_t number = 0;
  require(ext2fs_namei(fs_, EXT2_ROOT_INO, EXT2_ROOT_INO, path.c_str(), &number), path);
  return number;
}

ext2_inode_large Ext4Reader::inode(const std::string& path) const {
  ext2_inode_large found{};
  require(ext2fs_read_inode_full(fs_, find(path), EXT2_INODE(&found), sizeof found), path);
  return found;
}

std::string Ext4Reader::content(const std::string& path) const {
  ext2_inode_large found = inode(path);
  if (ext2fs_is_fast_symlink(EXT2_INODE(&found)) != 0) {
    return {reinterpret_cast<const char*>(found.i_block), found.i_size};
  }
  return content(path, 0, EXT2_I_SIZE(&found));
}

std::string Ext4Reader::content(const std::string& path, std::uint64_t at,
                                std::size_t count) const {
  ext2_file_t file = nullptr;
  require(ext2fs_file_open(fs_, find(path), 0, &file), path);
  const OnExit close([&] { ext2fs_file_close(file); });
  std::string bytes(count, '\0');
  unsigned got = 0;
  require(ext2fs_file_llseek(file, at, EXT2_SEEK_SET, nullptr), path);
  require(ext2fs_file_read(file, bytes.data(), static_cast<unsigned>(count), &got), path);
  bytes.resize(got);
  return bytes;
}

std::string Ext4Reader::xattr(const std::string& path, const std::string& name) const {
  ext2_xattr_handle* handle = nullptr;
  require(ext2fs_xattrs_open(fs_, find(path), &handle), path);
  void* value = nullptr;
  std::size_t size = 0;
  const OnExit close([&] {
    ext2fs_free_mem(&value);
    ext2fs_xattrs_close(&handle);
  });
  require(ext2fs_xattrs_read(handle), path);
  require(ext2fs_xattr_get(handle, name.c_str(), &value, &size), name);
  return {static_cast<const char*>(value), size};
}

std::map<std::string, ext2_ino_t> Ext4Reader::list(const std::string& path) const {
  std::map<std::string, ext2_ino_t> names;
  const auto collect = [](ext2_dir_entry* entry, int, int, char*, void* into) {
    const auto size = static_cast<std::size_t>(ext2fs_dirent_name_len(entry));
    static_cast<decltype(names)*>(into)->emplace(std::string(entry->name, size), entry->inode);
    return 0;
  };
  require(ext2fs_dir_iterate(fs_, find(path), 0, nullptr, collect, &names), path);
  names.erase(".");
  names.erase("..");
  return names;
}

}  // namespace lamella::image
