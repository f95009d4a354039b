#pragma once
#include <optional>
#include <string>
#include <vector>

#include "host/host.h"

namespace lamella::host {

// Rounds up to whole sectors, and refuses what no disk can be.
std::uint64_t checked_disk_size(std::uint64_t bytes);

// All from one cut, and all or none. Needs `from`, `size`, or both. Returns their size.
std::uint64_t create_disks(Host& host, const std::vector<std::string>& names,
                           const std::optional<std::string>& from,
                           std::optional<std::uint64_t> size);

// Returns the new size.
std::uint64_t resize_disk(Host& host, const std::string& name, std::uint64_t size);

}  // namespace lamella::host
