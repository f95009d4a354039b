// Deleting from the store. Calls throw Error.
#pragma once
#include "os/progress.h"
#include "store/pins.h"

namespace lamella::store {

struct Collected {
  std::uint64_t deleted_objects = 0;
  std::uint64_t repacked_packs = 0;
  // Less what repacking wrote.
  std::uint64_t freed_bytes = 0;
  std::uint64_t kept_bytes = 0;
  // Those that pin anything.
  std::vector<std::string> hosts;
  // Damage that kept something from being collected.
  std::vector<std::string> warnings;
};

// Deletes what no ref and no host needs, while other hosts go on. One thread of a host at a time.
Collected collect(const Link& link, Pins& pins, bool dry_run, const Progress& progress);

struct Purged {
  std::vector<std::string> names;
  std::uint64_t freed_bytes = 0;
};

// Deletes a tenant's refs and all its objects, whoever pins them.
Purged purge_tenant(const Link& link, const std::string& tenant, bool dry_run);

}  // namespace lamella::store
