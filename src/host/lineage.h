#pragma once
#include <optional>
#include <string>
#include <vector>

#include "host/queries.h"

namespace lamella::host {

struct LineageNode {
  // Its parent's place in the list.
  std::optional<std::size_t> parent;
  // One child goes on in its parent's column, and comes last. The others branch off to the next.
  std::size_t column = 0;
  Summary summary;
  std::vector<std::string> names;
  // It is a snapshot of a disk that no longer descends from it.
  bool abandoned = false;
};

// The states of `ref`, or of its disk, with all that they descend from and that descends from them.
// Without a ref, every state. Depth first, so each follows its parent. Throws Error.
std::vector<LineageNode> lineage(Host& host, const std::optional<std::string>& ref);

}  // namespace lamella::host
