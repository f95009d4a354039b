// A transport keeps what it knows of its connections here and not on its heap, so that this
// knowledge outlives a worker. The state is plain data: no pointers and no descriptor numbers.
// A worker may die between any two stores.
#pragma once
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "os/mapping.h"

namespace lamella::transport {

// Whether an earlier worker has left state of this layout in the memfd.
bool has_layout(int fd, std::uint64_t layout_tag) noexcept;

// Makes the memfd at least this long. Throws Error.
void extend_state_file(int fd, std::uint64_t bytes);

// Frees the memory from one offset up to another, which then reads as zeros.
void release_state_pages(int fd, std::uint64_t from, std::uint64_t to) noexcept;

// Sizes the memfd, maps it and faults it in. Unless it has this layout it comes back zeroed, but
// for a leading tag that names the layout. Throws Error.
os::Mapping map_state_file(int fd, std::uint64_t layout_tag, std::size_t bytes);

// A successor that sees a store after this sees all those before it.
inline void keep_store_order() noexcept { std::atomic_signal_fence(std::memory_order_seq_cst); }

// State::kLayoutTag names the transport and the version of the layout. All zeros is its start.
template <typename State>
class StateFile {
  static_assert(std::is_trivially_copyable_v<State> && std::is_standard_layout_v<State>);

 public:
  explicit StateFile(int fd) : mapping_(map_state_file(fd, State::kLayoutTag, sizeof(Layout))) {}

  State& operator*() const noexcept { return reinterpret_cast<Layout*>(mapping_.data())->state; }
  State* operator->() const noexcept { return &**this; }

 private:
  struct Layout {
    std::uint64_t tag;
    State state;
  };

  os::Mapping mapping_;
};

// A part of the state that changes whole or not at all.
template <typename Value>
class Committed {
 public:
  const Value& get() const noexcept { return copies_[current_]; }
  Value& get() noexcept { return copies_[current_]; }

  void commit(const Value& value) noexcept {
    copies_[current_ ^ 1] = value;
    keep_store_order();
    current_ ^= 1;
    keep_store_order();
  }

 private:
  std::array<Value, 2> copies_;
  std::uint8_t current_;
};

}  // namespace lamella::transport
