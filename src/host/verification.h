// Finding damage, and repairing it from the other copy. Calls throw Error.
#pragma once
#include <map>
#include <set>

#include "host/host.h"
#include "os/progress.h"

namespace lamella::host {

struct Verified {
  struct Damage {
    // A layer's id, or an object's URL or path.
    std::string what;
    std::string problem;
    bool repaired = false;
  };

  std::uint64_t checked_bytes = 0;
  std::vector<Damage> damage;
  // The names that still cannot be read whole.
  std::set<std::string> harmed;
  // Those that were published again.
  std::set<std::string> republished;
};

// The frozen layers of `ref`, or all.
Verified verify_host(Host& host, const std::optional<std::string>& ref, const Progress& progress);

// What the store has under that name, or under all.
Verified verify_store(Host& host, const std::optional<std::string>& name, const Progress& progress);

}  // namespace lamella::host
