#pragma once
#include "image/entry.h"

namespace lamella::image {

// Takes whole blocks of a file, from its block `index` on.
using VisitRun = std::function<void(std::uint64_t index, std::span<const std::byte> blocks)>;

// Cuts content into whole blocks, and visits in order those that are not all zeros. Throws
// EntryRefused.
void for_each_data_run(std::uint64_t size, const Content& content, const VisitRun& visit);

}  // namespace lamella::image
