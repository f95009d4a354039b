// Transfers of memory that is not in the CPU's cache.
#pragma once
#include <cstddef>

namespace lamella::os {

// memcpy for a destination that is seldom in the CPU's cache, and will not be read soon. Where it
// can, it writes whole lines past the cache, which spares reading each from memory first.
void streaming_copy(std::byte* to, const std::byte* from, std::size_t bytes) noexcept;

// Asks for the bytes in the second-level cache, since a batch would overflow the first. It never
// faults.
void prefetch_lines(const std::byte* start, std::size_t bytes) noexcept;

}  // namespace lamella::os
