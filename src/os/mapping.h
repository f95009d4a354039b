#pragma once
#include <cstddef>
#include <cstdint>
#include <utility>

#include "os/fd.h"

namespace lamella::os {

enum class Access : std::uint8_t { read_only, read_write };

// Owns a shared mapping of a file. Touching it beyond the file's end raises SIGBUS.
class Mapping {
 public:
  Mapping() noexcept = default;
  // Throws Error. `offset` is a multiple of the page size.
  Mapping(int fd, std::uint64_t offset, std::size_t bytes, Access access);
  Mapping(Mapping&& other) noexcept
      : start_(std::exchange(other.start_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(start_, other.start_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const noexcept { return start_; }
  std::size_t size() const noexcept { return bytes_; }

 private:
  std::byte* start_ = nullptr;
  std::size_t bytes_ = 0;
};

// A zeroed memfd that nobody can shrink, so a mapping of it never faults. Throws Error.
Fd make_memory_file(const char* name, std::size_t bytes);

}  // namespace lamella::os
