#pragma once
#include "host/queries.h"

namespace lamella::host {

struct Usage {
  std::string name;
  Kind kind = Kind::snapshot;
  // In layers that no other name reads through, and in the rest of its layers.
  std::uint64_t own_bytes = 0;
  std::uint64_t shared_bytes = 0;
  // By removing it and then collecting: its own, and what later layers have overwritten.
  std::uint64_t freed_bytes = 0;
};

struct HostUsage {
  // In the order of list().
  std::vector<Usage> names;
  std::uint64_t total_bytes = 0;
};

// Host space, so what is only in the store counts for nothing. Throws Error.
HostUsage usage(Host& host, const Progress& progress);

}  // namespace lamella::host
