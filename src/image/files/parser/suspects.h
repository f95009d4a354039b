// From changed blocks to the inodes that they may have changed.
#pragma once
#include <algorithm>

#include "image/files/parser/file_system.h"

namespace lamella::image::files {

// The bytes of the disk that may differ between two file systems, replayed journals included.
class ChangedBytes {
 public:
  ChangedBytes(const FileSystem& before, const FileSystem& after);

  bool empty() const { return ranges_.empty(); }
  // The first changed byte from `at` on, or the largest number.
  std::uint64_t next_from(std::uint64_t at) const;
  bool touch(std::uint64_t at, std::uint64_t bytes) const { return next_from(at) < at + bytes; }

 private:
  struct Range {
    std::uint64_t at;
    std::uint64_t end;
  };

  std::vector<Range> ranges_;
};

// An inode that is no suspect has the same bytes, in its table and in all its blocks, on both
// sides. That holds whatever the two have to do with each other.
//
// ext4 has no map from a block to its owner, and a write need not change an inode. So this takes
// one pass over the written parts of the inode tables. It reads no file's data.
class Suspects {
 public:
  Suspects(FileSystem& before, FileSystem& after, const ChangedBytes& changed);

  bool none() const { return !everything_ && suspects_.empty(); }
  bool include(ext2_ino_t number) const {
    return everything_ || std::ranges::binary_search(suspects_, number);
  }
  // Answers only for inodes that are no suspects.
  bool is_directory(ext2_ino_t number) const {
    return std::ranges::binary_search(directories_, number);
  }

 private:
  void scan_group(dgrp_t group);
  void classify(ext2_ino_t number, std::string_view bytes);
  bool holds_changed_block(const Node& node) const;

  FileSystem& before_;
  FileSystem& after_;
  const ChangedBytes& changed_;
  bool everything_ = false;
  std::vector<ext2_ino_t> suspects_;
  std::vector<ext2_ino_t> directories_;
};

}  // namespace lamella::image::files
