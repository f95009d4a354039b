// All that the server knows of its connections and cannot read back from guest memory. It lives in
// the state file, which is faulted in whole, so keep it small. Change the tag with the layout.
#pragma once
#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>

#include "transport/vhost_user/wire.h"

namespace lamella::transport::vhost_user {

inline constexpr std::size_t kMostQueues = 64;
inline constexpr std::size_t kLargestQueue = 1024;
inline constexpr std::size_t kMostRegions = 64;
inline constexpr std::size_t kMostClients = 8;

struct RingState {
  // In the front end's address space.
  std::uint64_t descriptors_address;
  std::uint64_t available_address;
  std::uint64_t used_address;
  std::uint16_t size;
  std::uint16_t next_available;
  // The heads of used entries before this index have been cleared from `in_flight`.
  std::uint16_t settled_used;
  bool started;
  bool enabled;
  // A head is set before its request runs, and cleared after its completion is published. So even
  // without an in-flight region, a successor can clear the heads from `settled_used` up to the used
  // index, run the rest again, and go on from the used index plus their number.
  std::bitset<kLargestQueue> in_flight;
};

// A slot of zero bytes is free.
using MemoryTable = std::array<Region, kMostRegions>;

enum class CacheChoice : std::uint8_t { not_made, write_back, write_through };

struct SessionState {
  bool in_use;
  CacheChoice cache;
  std::uint64_t features;
  std::uint64_t protocol_features;
  // The capacity that the front end has read, or has been asked to read.
  std::uint64_t announced_bytes;
  InflightShape inflight;
  MemoryTable memory;
  std::array<RingState, kMostQueues> rings;
};

struct State {
  static constexpr std::uint64_t kLayoutTag = 0x3130'7473'6f68'766c;  // "lvhost01"

  std::array<SessionState, kMostClients> sessions;
};

}  // namespace lamella::transport::vhost_user
