// The working copy of a live layer's bitmaps: a radix tree in memory that outlives the process.
//
// An entry is either one state for all the blocks under it, or the place of a child. So memory and
// time follow the number of changed places, never the size of the disk or of a range. A child is
// filled before the one store that links it, and is never freed: a process killed at any
// instruction leaves a valid tree, and another thread may read while the owner writes.
//
// The memory is a mapped file, so any use of it can fail with the host's disk. A call then stops
// as if the process had been killed, and counts a fault; what it returns is meaningless.
#pragma once
#include <atomic>
#include <memory>

#include "block/extent.h"
#include "os/storage.h"

namespace lamella::block {

class StateTree {
 public:
  // Takes over the tree in `memory` if it can be trusted, and otherwise starts an empty one.
  // Throws Error.
  explicit StateTree(std::unique_ptr<os::LastingMemory> memory);

  // Moves a tree into the memory's era, for a caller who knows that nothing was lost in between.
  static void vouch_for(os::LastingMemory& memory) noexcept;

  // Whether this is the tree of an earlier process, with changes that may not be durable yet.
  bool resumed() const noexcept { return resumed_; }
  // Whether the next process may take this tree over.
  void set_trusted(bool trusted) noexcept;

  // Whoever acts on an answer must see that this has not changed meanwhile.
  std::uint64_t faults() const noexcept { return faults_.load(std::memory_order_relaxed); }

  // The blocks from `first` that share its state, up to `limit` at most.
  Extent run_at(BlockIndex first, BlockIndex limit) const noexcept;

  // Makes sure that the next set() has room. Returns an errno, or 0.
  [[nodiscard]] int reserve() noexcept;
  // Returns whether anything changed.
  bool set(const Extent& extent) noexcept;

 private:
  struct Header;
  using Entry = std::uint32_t;

  template <typename Work>
  bool guarded(Work work) const noexcept;
  Header& header() const noexcept;
  template <typename Word>
  Word* child(Entry entry) const noexcept;
  Extent piece_at(BlockIndex block) const noexcept;
  bool set_under(Entry& entry, BlockIndex first, unsigned span_bits, const Extent& extent) noexcept;
  Entry split(Entry uniform, unsigned span_bits) noexcept;

  std::unique_ptr<os::LastingMemory> memory_;
  std::byte* base_ = nullptr;
  bool resumed_ = false;
  mutable std::atomic<std::uint64_t> faults_ = 0;
};

}  // namespace lamella::block
