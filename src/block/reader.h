#pragma once
#include <vector>

#include "block/owner_table.h"
#include "block/stack.h"
#include "block/supplier.h"
#include "block/window_cache.h"

namespace lamella::block {

// The parts of a read that must wait for a device.
class ColdReads {
 public:
  bool empty() const { return pieces_.empty(); }
  // A null owner means whichever frozen layers hold those bytes.
  void add(const Stack& stack, const Layer* owner, std::uint64_t at, std::uint64_t bytes,
           BufferCursor& out);
  // Blocks. Returns an errno or 0, and leaves what lazy layers lack in needs().
  [[nodiscard]] int run();
  std::span<const Need> needs() const { return needs_; }

 private:
  struct Piece {
    const Layer* owner;
    std::uint64_t at;
    std::uint64_t bytes;
    std::vector<iovec> buffers;
  };

  int run_unresolved(const Piece& piece);
  int read(const Layer& owner, std::uint64_t at, std::uint64_t bytes, os::Buffers buffers);

  // As it was when the read began. It keeps the owners open.
  std::optional<Stack> stack_;
  std::vector<Piece> pieces_;
  std::vector<Need> needs_;
};

// The read path. Threads: the home thread.
class Reader {
 public:
  Reader(const Stack& stack, WindowCache& windows) : stack_(stack), windows_(windows) {}

  // Fills what it can without waiting, and leaves the rest in `cold`.
  void read(std::uint64_t at, std::uint64_t bytes, os::Buffers buffers, ColdReads& cold);
  // The frozen layers changed other than by one more on top.
  void forget_owners() { owners_.clear(); }

 private:
  const Stack& stack_;
  WindowCache& windows_;
  OwnerTable owners_;
};

}  // namespace lamella::block
