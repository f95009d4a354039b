#pragma once
#include <vector>

#include "block/frozen_layer.h"
#include "block/partial_file.h"
#include "os/fd.h"

namespace lamella::block {

// A frozen layer's files, as they travel between processes.
struct FrozenDescriptors {
  std::uint64_t id = 0;
  os::Fd data;
  os::Fd map;
  // Only for a lazy layer.
  os::Fd presence;

  // In the order above.
  std::vector<int> numbers() const;
  FrozenDescriptors duplicate() const;
};

// Throws Error.
std::shared_ptr<const FrozenLayer> open_frozen(FrozenDescriptors files,
                                               PartialFile::Fetch fetch = {});

}  // namespace lamella::block
