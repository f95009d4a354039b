#pragma once
#include <optional>
#include <string>
#include <vector>

#include "host/file_systems.h"
#include "host/host.h"

namespace lamella::host {

// Rounds up to whole sectors, and refuses what no disk can be.
std::uint64_t checked_disk_size(std::uint64_t bytes);

struct Sizing {
  // Leave an ext4 on the disk at the size that it has.
  bool capacity_only = false;
  Progress progress = [](std::uint64_t, std::uint64_t) {};
};

struct Sized {
  std::uint64_t size_bytes = 0;
  Growth growth = Growth::untouched;
};

// All from one cut, and all or none. Needs `from`, `size`, or both.
Sized create_disks(Host& host, const std::vector<std::string>& names,
                   const std::optional<std::string>& from, std::optional<std::uint64_t> size,
                   const Sizing& sizing = {}, const catalog::Policy& policy = {},
                   const catalog::BeforeCommit<Sized>& before_commit = {});

Sized resize_disk(Host& host, const std::string& name, std::uint64_t size,
                  const Sizing& sizing = {});

}  // namespace lamella::host
