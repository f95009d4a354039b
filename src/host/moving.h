// Moving a disk between hosts, with or without the help of the old one. Calls throw Error.
#pragma once
#include <chrono>
#include <optional>
#include <string>

#include "host/host.h"
#include "host/pulling.h"

namespace lamella::host {

// Also notes for `status` whether a disk of that name here may still publish.
store::Owner look_up_owner(Host& host, const StoreAccess& store, const std::string& disk);
// The same for every disk here.
void look_up_owners(Host& host);

struct HandOverOptions {
  // Even under a connected client.
  bool force = false;
  // Even if the store has the name for something else.
  bool replace = false;
  // For each wait for the store.
  std::optional<std::chrono::milliseconds> timeout;
};

struct HandedOver {
  bool detached = false;
  // What was left to publish once the disk stood still.
  std::uint64_t last_change_bytes = 0;
};

// Publishes the disk while it is served, detaches it, publishes the rest, and leaves its name to
// the first host that pulls it. The disk stays here too.
HandedOver hand_over(Host& host, const std::string& disk, const HandOverOptions& options,
                     const Progress& progress);

struct Received {
  Pulled pulled;
  // The store's name for what was pulled.
  std::string from;
  // Set if this host has taken the name.
  std::optional<std::string> previous_host;
};

// A pull that also takes a disk's name if that was handed over, or with `take_over` whoever has it.
Received receive(Host& host, const std::string& name, const PullOptions& options, bool take_over,
                 const Progress& progress);

}  // namespace lamella::host
