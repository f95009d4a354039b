// The local copies of what is in the store are a cache. Calls throw Error.
#pragma once
#include "host/host.h"
#include "os/progress.h"

namespace lamella::host {

// The lock that trimming holds, among those on names.
inline const std::string kEvictionLock = "trimming the cache";

std::uint64_t cached_bytes(Host& host);

// Evicts until the cache is within its limit: first what no disk reads through, and the longest
// unused first. False if a reader has yet to let go of something, so that it needs another call.
bool trim_cache(Host& host, const Progress& progress);

}  // namespace lamella::host
