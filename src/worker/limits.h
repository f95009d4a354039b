// What one disk may take of its host. It is part of the control protocol.
#pragma once
#include <cstdint>

namespace lamella::worker {

// Writes that found the host full go on once this much is free. What is freed below that is the
// daemon's, which needs it to remove things.
inline constexpr std::uint64_t kRoomToResumeBytes = std::uint64_t{8} << 20;

// Zero means no limit.
struct Limits {
  std::uint64_t requests_per_second = 0;
  std::uint64_t bytes_per_second = 0;
  std::uint64_t host_bytes = 0;
  // What the disk's snapshots take of `host_bytes`, and the oldest layer that this leaves out.
  std::uint64_t charged_bytes = 0;
  std::uint64_t first_uncharged_layer = 0;
};

}  // namespace lamella::worker
