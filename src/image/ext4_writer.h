#pragma once
#include <sys/types.h>

#include <memory>
#include <string_view>

#include "image/entry.h"
#include "image/ext4_geometry.h"
#include "image/import.h"

namespace lamella::image {

enum class Inode : std::uint32_t {};
inline constexpr Inode kRootInode{2};

// Makes a journalled ext4 on a Target, one entry at a time, with no mount and no privilege.
//
// Entries come in any order that puts a directory before what is in it. Content is streamed; only
// names stay in memory. The same calls give the same bytes.
//
// Calls throw EntryRefused, OutOfRoom, or whatever the target or the content threw. After that the
// writer can only be destroyed, and the target holds nothing of use.
// Threads: one for each writer.
class Ext4Writer {
 public:
  // The target is all zeros but for the filled blocks, and already has its size. The UUID derives
  // from `identity`.
  Ext4Writer(Target& target, const Ext4Geometry& geometry, std::uint64_t identity,
             const Attributes& root);
  ~Ext4Writer();

  Inode add_directory(Inode parent, std::string_view name, const Attributes& attributes);
  Inode add_file(Inode parent, std::string_view name, const Attributes& attributes,
                 std::uint64_t size, const Content& content);
  // Its content lies in blocks that the geometry lists as filled.
  Inode add_filled_file(Inode parent, std::string_view name, const Attributes& attributes,
                        std::uint64_t size, std::span<const FileExtent> extents);
  Inode add_symlink(Inode parent, std::string_view name, const Attributes& attributes,
                    std::string_view target);
  // `type` is S_IFCHR, S_IFBLK, S_IFIFO or S_IFSOCK. Only the first two have a `device`.
  Inode add_special(Inode parent, std::string_view name, const Attributes& attributes, mode_t type,
                    dev_t device);
  void add_hard_link(Inode parent, std::string_view name, Inode existing);

  // Adds lost+found unless there is one, and completes the file system. Call it once, last.
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lamella::image
