#pragma once
#include "image/files/parser/file_system.h"
#include "image/files/records.h"

namespace lamella::image::files {

struct Owner {
  std::uint32_t uid = 0;
  std::uint32_t gid = 0;
};

// Changes an existing ext4. A file's data goes to the daemon at once, and all else on commit(), so
// after a failure the daemon must drop what it got. Calls throw Error.
class Editor {
 public:
  explicit Editor(FileSystem& files);

  // An inode without a name. A regular file has its size, and is all holes.
  ext2_ino_t create(ext2_ino_t parent, const Entry& entry, const Owner& owner);
  // Whole blocks, after any that the file has.
  void append(ext2_ino_t number, std::uint64_t first_block, std::string_view blocks);
  // The name must be free.
  void link(ext2_ino_t directory, const std::string& name, ext2_ino_t number);
  void count_another_link(ext2_ino_t number);
  // Not for directories. The file goes with its last name.
  void unlink(ext2_ino_t directory, const std::string& name, Node node);
  void set_modified(ext2_ino_t number, const timespec& time);
  void commit();

 private:
  void create_directory(ext2_ino_t parent, ext2_ino_t number);
  void create_leaf(ext2_ino_t number, const Entry::Facts& facts);
  void grow_directory(ext2_ino_t number);
  void save(const Node& node);

  FileSystem& files_;
  ext2_filsys fs_;
  blk64_t next_block_ = 0;
};

}  // namespace lamella::image::files
