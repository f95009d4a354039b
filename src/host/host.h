#pragma once
#include "catalog/catalog.h"
#include "host/flattener.h"
#include "host/layer_files.h"
#include "host/name_locks.h"
#include "host/root.h"
#include "host/workers.h"

namespace lamella::host {

// One open root: what the operations in this folder work on. They may be called from any thread,
// block, and throw Error. Each takes effect in a single commit, so an interrupted one leaves the
// old state or the new.
struct Host {
  // Takes the root's lock and clears up after a crash or a reboot. Throws Error.
  explicit Host(Root where);

  Root root;
  os::Fd root_lock;
  LayerFiles layers;
  catalog::Catalog catalog;
  NameLocks locks;
  Workers workers;
  Flattener flattener;
};

}  // namespace lamella::host
