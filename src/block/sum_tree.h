// The checksums of a layer that takes writes. Each is taken as its block is written, so the device
// never gets to choose what is certified.
//
// They lie in a radix tree in a mapped file, whose size follows the blocks that were written and
// not their spread. A checksum is cleared before its block changes and set afterwards, so a killed
// process leaves none that is wrong. A power cut may, and so the file outlives the working state
// only if it was closed.
#pragma once
#include <memory>
#include <span>
#include <vector>

#include "block/sums.h"

namespace lamella::block {

// Calls return an errno or 0. Threads: one, but any number once nothing changes it.
class SumTree {
 public:
  // Whether a file is one, as opposed to a SumsFile.
  static bool is_in(os::File& file);

  SumTree(std::shared_ptr<os::File> file, os::Access access);

  // A block whose checksum is not known gets 0.
  [[nodiscard]] int get(BlockIndex first, std::span<Sum> out,
                        os::Wait wait = os::Wait::as_needed) const noexcept;

  // For a layer that may have lost writes: forgets all checksums, unless the file was closed.
  [[nodiscard]] int forget_unless_closed() noexcept;
  // Durably takes the mark of close() away. It blocks the first time, and clear() does it too.
  [[nodiscard]] int begin_changes() noexcept;
  // Call it before the blocks change. On a full host, blocks that have no checksum yet get none.
  [[nodiscard]] int clear(const Extent& extent) noexcept;
  [[nodiscard]] int set(BlockIndex first, std::span<const Sum> sums) noexcept;

  [[nodiscard]] int sync() noexcept;
  // Call it after sync(), once all the layer's data is durable. The mark needs no sync of its own,
  // since the file is only forgotten without it.
  void close() noexcept;
  // The errno of a failed sync, after which the checksums must not be trusted.
  int sync_failure() const { return sync_failure_; }

 private:
  // A node's place in the file, in nodes. 0 is none.
  using Node = std::uint32_t;
  struct KnownParent {
    std::uint32_t index = 0;
    Node node = 0;
  };

  int load(std::uint64_t at, void* out, std::size_t bytes) const noexcept;
  int store(std::uint64_t at, const void* in, std::size_t bytes) noexcept;
  int write_header(bool closed) noexcept;
  int read_leaves(Node parent, BlockIndex first, std::span<Sum> out, os::Wait wait) const noexcept;
  bool can_be_child(Node child, Node parent) const noexcept;
  int find_child(Node parent, BlockIndex block, unsigned shift, Node& child) const noexcept;
  int make_child(Node parent, BlockIndex block, unsigned shift, Node& child) noexcept;
  int make_leaf(BlockIndex block, Node& leaf) noexcept;
  int grow() noexcept;
  void map() noexcept;

  std::shared_ptr<os::File> file_;
  os::Access access_;
  std::uint64_t file_bytes_;
  // What an earlier process left unused stays so, which saves keeping a count in the file.
  std::uint64_t used_bytes_;
  std::uint64_t mapped_bytes_ = 0;
  std::unique_ptr<os::Window> window_;
  // The nodes just above the leaves that were written lately.
  std::vector<KnownParent> parents_;
  bool is_changing_ = false;
  int sync_failure_ = 0;
};

}  // namespace lamella::block
