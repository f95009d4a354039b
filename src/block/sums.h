// A frozen layer's checksums: one for each data block, in the order of the blocks.
#pragma once
#include <functional>
#include <span>
#include <vector>

#include "block/frozen_layer.h"

namespace lamella::block {

// Never 0, which in a lazy layer's file stands for an absent block.
using Sum = std::uint64_t;
Sum sum_of(std::span<const std::byte> block);

// Calls throw Error. Threads: any number.
class SumsFile {
 public:
  // An empty file is made a sums file, if it can be written.
  SumsFile(std::shared_ptr<os::File> file, std::uint64_t layer_id);

  // Returns whether the file needed it.
  static bool restore_header(os::File& file, std::uint64_t layer_id);

  bool empty() const;
  // What has never been written reads as 0.
  std::vector<Sum> read(std::uint64_t ordinal, std::size_t count) const;
  // The same, giving an errno or 0.
  [[nodiscard]] int read_into(std::uint64_t ordinal, std::span<Sum> out,
                              os::Wait wait) const noexcept;
  void write(std::uint64_t ordinal, std::span<const Sum> sums);
  void sync();

 private:
  std::shared_ptr<os::File> file_;
  std::uint64_t layer_id_;
};

// Numbers a frozen layer's data blocks from 0. Calls throw Error. Threads: any number.
class DataBlocks {
 public:
  // The most that one visit covers.
  static constexpr BlockIndex kStepBlocks = 256;
  using Visit = std::function<void(const Extent& extent, std::uint64_t ordinal)>;

  enum class BadPages : std::uint8_t { refuse, go_around };

  // Reads the whole map. Going around leaves the blocks from its first bad page to its last
  // without numbers.
  explicit DataBlocks(std::shared_ptr<const FrozenLayer> layer,
                      BadPages bad_pages = BadPages::refuse);

  const FrozenLayer& layer() const { return *layer_; }
  // Where data next may lie, from that block on, or kMaxBlocks.
  BlockIndex next_from(BlockIndex block) const;
  // The data in [first, end), in rising order.
  void for_each(BlockIndex first, BlockIndex end, const Visit& visit) const;
  // For a data block. Returns an errno or 0.
  [[nodiscard]] int ordinal_of(BlockIndex block, os::Wait wait,
                               std::uint64_t& ordinal) const noexcept;

 private:
  // A run of data, and the number of its first block.
  struct Milestone {
    std::uint32_t block;
    std::uint32_t end;
    std::uint32_t ordinal;
  };

  const Milestone& milestone_before(BlockIndex block) const;
  Extent run_at(TableCursor& cursor, BlockIndex first) const;

  std::shared_ptr<const FrozenLayer> layer_;
  std::vector<Milestone> milestones_{{0, 0, 0}};
};

}  // namespace lamella::block
