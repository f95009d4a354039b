// A transport keeps what it knows of its connections here and not on its heap, so that this
// knowledge outlives a worker. The state is plain data: no pointers and no descriptor numbers.
#pragma once
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "os/mapping.h"

namespace lamella::transport {

// What to do with the state that an earlier worker has left.
enum class Leftovers : std::uint8_t { drop, keep };

// Sizes the memfd, maps it and faults it in. Unless leftovers are kept it comes back zeroed, but
// for a leading tag that names the layout. Throws Error.
os::Mapping map_state_file(int fd, std::uint64_t layout_tag, std::size_t bytes,
                           Leftovers leftovers);

// State::kLayoutTag names the transport and the version of the layout. All zeros is its start.
template <typename State>
class StateFile {
  static_assert(std::is_trivially_copyable_v<State> && std::is_standard_layout_v<State>);

 public:
  explicit StateFile(int fd, Leftovers leftovers = Leftovers::drop)
      : mapping_(map_state_file(fd, State::kLayoutTag, sizeof(Layout), leftovers)) {}

  State& operator*() const noexcept { return reinterpret_cast<Layout*>(mapping_.data())->state; }
  State* operator->() const noexcept { return &**this; }

 private:
  struct Layout {
    std::uint64_t tag;
    State state;
  };

  os::Mapping mapping_;
};

}  // namespace lamella::transport
