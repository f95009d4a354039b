#pragma once
#include <sys/stat.h>

#include <map>
#include <string>
#include <vector>

#include "os/files.h"

namespace lamella::image {

// Steps through a directory tree: a directory before what is in it, and names in byte order.
//
// It follows no symlink below the root, and holds one descriptor and no path, so any depth works.
// A mounted /proc or /sys counts as an empty directory. Everything here throws Error.
class TreeWalk {
 public:
  // Starts on the root.
  explicit TreeWalk(os::Path root);

  // Moves to the next entry. False once there is none.
  bool advance();

  // 0 for the root.
  std::size_t depth() const noexcept { return levels_.size(); }
  const std::string& name() const noexcept { return name_; }
  const struct stat& info() const noexcept { return info_; }
  // For messages only.
  std::string path() const;

  // Those that mean something on another file system.
  std::map<std::string, std::string> xattrs() const;
  std::string link_target() const;
  os::Fd open() const;

 private:
  struct Level {
    struct stat info;
    std::vector<std::string> names;
    std::size_t visited = 0;
  };

  void descend();
  void ascend();
  void look_at(const std::string& name);
  std::vector<std::string> names_in(int directory) const;
  os::Fd open_same(const char* name, const struct stat& expected) const;
  [[noreturn]] void fail_to(std::string_view action) const;

  os::Path root_;
  os::Fd directory_;  // The one that holds the current entry.
  std::vector<Level> levels_;
  std::string name_;
  struct stat info_{};
};

}  // namespace lamella::image
