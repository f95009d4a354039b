// Freeing the blocks of removed snapshots that still have descendants. Calls throw Error.
#pragma once
#include "host/merging.h"

namespace lamella::host {

// How much copying a freed byte is worth.
enum class Effort : std::uint8_t { background, asked };

// The lock that a sweep holds, among those on names.
inline const std::string kSweepLock = "sweeping the host";

struct Squash {
  // The part of a run of unseen layers to merge, which may be none.
  Run run;
  std::uint64_t freed_bytes = 0;
};

Squash plan_squash(Host& host, Run unseen, Effort effort);

struct Swept {
  std::uint64_t freed_bytes = 0;
  // How many fewer there are.
  std::uint64_t removed_layers = 0;
  std::vector<std::string> warnings;
};

// Takes nameless ancestors out of the history, merges each layer that only one other stands on into
// that one, and drops the shortcuts that nobody uses.
Swept sweep(Host& host, Effort effort, bool dry_run, const Progress& progress);
// The same on request. It returns once the space is back.
Swept collect_host(Host& host, bool dry_run, const Progress& progress);

}  // namespace lamella::host
