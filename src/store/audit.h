#pragma once
#include <map>

#include "os/progress.h"
#include "store/refs.h"

namespace lamella::store {

struct Audit {
  std::uint64_t checked_bytes = 0;
  // What is wrong with each object, by key.
  std::map<std::string, std::string> damaged_objects;
  // What nothing new should be built on.
  std::set<std::string> damaged_units;
  // Those that refer to any of that, and the names among them that cannot be read whole.
  std::vector<FoundRef> affected;
  std::set<std::string> harmed;
};

// Reads all that these refs need, and checks it against their hashes. Throws Error.
Audit audit(const Link& link, const std::vector<FoundRef>& refs, const Progress& progress);

}  // namespace lamella::store
