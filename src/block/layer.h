#pragma once
#include <cstdint>
#include <memory>

#include "os/storage.h"

namespace lamella::block {

class PartialFile;

// What live and frozen layers share.
struct Layer {
  // Never reused within a disk. It shows in messages.
  std::uint64_t id = 0;
  // Sparse, with block n at offset n × 4096.
  std::shared_ptr<os::File> data;
  std::shared_ptr<os::File> map;
  // For a lazy layer, the same object as `data`.
  const PartialFile* partial = nullptr;
};

}  // namespace lamella::block
