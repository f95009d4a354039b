#pragma once
#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "host/host.h"

namespace lamella::host {

struct TakenSnapshot {
  std::string name;
  std::chrono::nanoseconds pause{};
  catalog::Snapshot snapshot;
};

// Each ref is DISK or DISK@NAME. All the disks are cut at one instant.
std::vector<TakenSnapshot> take_snapshots(Host& host, const std::vector<std::string>& refs);

// What `ref` holds now: for a disk, a nameless snapshot that becomes its parent. Needs the lock on
// `ref`, and lasts at least as long as that is held.
catalog::Snapshot still_picture(Host& host, const std::string& ref);

// Returns the name under which the abandoned state was saved, unless `discard`.
std::optional<std::string> roll_back(Host& host, const std::string& ref, bool discard);

}  // namespace lamella::host
