#pragma once
#include <cstdint>
#include <optional>
#include <string>

#include "host/host.h"
#include "os/progress.h"

namespace lamella::host {

struct MemoryImport {
  // NAME, or NAME@NAME where the first is no disk.
  std::string name;
  // An image or a snapshot of at most that size, which becomes the parent.
  std::optional<std::string> base;
  // Empty for the base's, or for none.
  std::string tenant;
  std::uint64_t size_bytes = 0;
  // Gives that many bytes. Borrowed.
  int stream = -1;
};

// Stores the blocks of the stream that differ from the base, or from zeros.
catalog::Snapshot import_memory(Host& host, const MemoryImport& request, const Progress& progress);

}  // namespace lamella::host
