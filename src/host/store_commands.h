// What a person does to the store as a whole. Calls throw Error.
#pragma once
#include "host/host.h"
#include "host/remote.h"
#include "store/collector.h"
#include "store/refs.h"

namespace lamella::host {

void set_store(Host& host, const Remote::Change& change);
// First fetches all that is only in the store.
void unset_store(Host& host, const Progress& progress);

std::vector<store::FoundRef> list_remote(Host& host);
// Refuses them all if the store lacks one. What this host has stays.
void remove_remote(Host& host, const std::vector<std::string>& names, bool dry_run = false);
store::Collected collect_store(Host& host, bool dry_run, const Progress& progress);
void forget_host(Host& host, const std::string& name, bool dry_run = false);

struct PurgedTenant {
  std::vector<std::string> names;
  store::Purged in_store;
};

// Removes all of a tenant from this host and from the store.
PurgedTenant purge(Host& host, const std::string& tenant, bool force, bool dry_run);

}  // namespace lamella::host
