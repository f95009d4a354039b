#pragma once
#include <sys/stat.h>

#include <functional>
#include <memory>
#include <unordered_set>
#include <vector>

#include "image/files/parser/view.h"

namespace lamella::image::files {

struct Node {
  ext2_ino_t number = 0;
  ext2_inode_large raw{};

  // The library takes no pointers to const.
  ext2_inode* fields() const { return EXT2_INODE(const_cast<ext2_inode_large*>(&raw)); }
  mode_t type() const { return raw.i_mode & S_IFMT; }
  mode_t permissions() const { return raw.i_mode & 07777; }
  bool is_directory() const { return type() == S_IFDIR; }
  bool has_other_names() const { return !is_directory() && raw.i_links_count > 1; }
  bool has_fine_times() const;
  std::uint64_t size() const { return EXT2_I_SIZE(&raw); }
  std::uint32_t uid() const {
    return raw.i_uid | std::uint32_t{raw.osd2.linux2.l_i_uid_high} << 16;
  }
  std::uint32_t gid() const {
    return raw.i_gid | std::uint32_t{raw.osd2.linux2.l_i_gid_high} << 16;
  }
  timespec modified() const;
  // 0 unless it is a device.
  dev_t device() const;
};

struct Child {
  std::string name;
  ext2_ino_t number = 0;
};

// Where a path leads.
struct Location {
  ext2_ino_t parent = 0;
  // Without symlinks. Empty for the root.
  std::string path;
  // 0 if only the last name is missing.
  ext2_ino_t number = 0;
};

// An ext2, ext3 or ext4 as a guest would find it after a crash: with its journal replayed.
// Calls throw Error.
class FileSystem {
 public:
  explicit FileSystem(View& view);

  ext2_filsys fs() const { return fs_.get(); }
  View& view() const { return view_; }
  std::uint64_t block_bytes() const { return fs_->blocksize; }
  // Takes the result of every library call.
  void check(errcode_t result) const;
  // Accounts for bytes of files and directories that are about to be read. Those of a sound file
  // system share no blocks, so this bounds the work that any image can cause.
  void spend(std::uint64_t bytes);

  Node node(ext2_ino_t number) const;
  // Sorted by name, without "." and "..". `wanted` must not throw.
  std::vector<Child> children(ext2_ino_t directory,
                              const std::function<bool(ext2_ino_t)>& wanted = {});
  // 0 if there is none.
  ext2_ino_t lookup(ext2_ino_t directory, const std::string& name) const;
  // Values are as getxattr(2) gives them.
  std::map<std::string, std::string> xattrs(const Node& node) const;
  std::string link_target(const Node& node);

  // As if the file system were the root: symlinks and ".." never lead out of it.
  Location locate(const std::string& path);
  Node find(const std::string& path);

 private:
  struct Free {
    void operator()(ext2_filsys fs) const noexcept { ext2fs_free(fs); }
  };

  void open();
  [[noreturn]] void fail_to_find(int cause, const std::string& path) const;

  View& view_;
  std::unique_ptr<struct_ext2_filsys, Free> fs_;
  std::uint64_t spent_ = 0;
};

// Keeps one pass over a tree finite.
class Tour {
 public:
  explicit Tour(FileSystem& files) : files_(files) {}

  // The directory's children. Refuses one that it has seen before, or that lies too deep.
  std::vector<Child> enter(ext2_ino_t directory, std::size_t depth,
                           const std::function<bool(ext2_ino_t)>& wanted = {});

  // Calls `visit` for the node and all below it, a directory before what is in it.
  using Visit = std::function<void(const std::string& path, std::size_t depth, const Node& node)>;
  void walk(const std::string& path, std::size_t depth, const Node& node, const Visit& visit);

 private:
  FileSystem& files_;
  std::unordered_set<ext2_ino_t> seen_;
};

}  // namespace lamella::image::files
