// The kernel hands each request out once, and its caller then waits for the answer beyond the reach
// of any signal. So requests are read straight into memory that outlives the worker, and stay there
// until they are answered.
#pragma once
#include <linux/fuse.h>

#include <array>
#include <cstring>

#include "transport/fuse/server.h"

namespace lamella::transport::fuse {

// One request as the kernel wrote it. It is free while header.len is 0.
struct Slot {
  fuse_in_header header;
  // Those of a read or a write fill it. Longer ones run on into `data`.
  std::array<std::byte, sizeof(fuse_write_in)> arguments;
  // What a write brings, or what a read takes back.
  std::array<std::byte, kLargestFuseTransfer> data;

  template <typename Arguments>
  Arguments arguments_as() const {
    Arguments value{};
    std::memcpy(&value, reinterpret_cast<const std::byte*>(this) + sizeof header, sizeof value);
    return value;
  }
};

// Changed in one store, so that an open or a release counts once even if it is replayed.
struct alignas(8) Handles {
  std::uint32_t open;
  // The low half of the number of the request that changed it last.
  std::uint32_t changed_by;
};

struct Attributes {
  // 0 until the first server has filled these in.
  std::uint32_t mode;
  std::uint32_t uid;
  std::uint32_t gid;
  std::uint64_t time;
};

struct State {
  static constexpr std::uint64_t kLayoutTag = 0x0001'6573'7566;  // "fuse", version 1.
  static constexpr std::size_t kSlots = 16;

  Handles handles;
  Attributes attributes;
  std::array<Slot, kSlots> slots;
  // For the Takeover. A file that ends before this is extended with zeros.
  std::uint32_t strikes;
  // Each handle bears the one that it was opened in, and fails in any other.
  std::uint32_t generation;
};

}  // namespace lamella::transport::fuse
