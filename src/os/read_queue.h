#pragma once
#include <functional>

#include "os/storage.h"

namespace lamella::os {

// Reads that wait for a device without a thread each, and reach it in batches.
// Threads: the home thread of a Scheduler.
class ReadQueue {
 public:
  // False for any failure, even a short read. The same read through File then tells why.
  using Done = std::function<void(bool whole)>;

  virtual ~ReadQueue() = default;
  // How many more reads it takes now.
  virtual std::size_t room() const noexcept = 0;
  // The file and the list of buffers must last until `done`, which never runs before this returns.
  virtual void read(File& file, std::uint64_t at, Buffers out, Done done) = 0;
  // It keeps each file that it has read open until this is called.
  virtual void forget(const File& file) noexcept = 0;
  // For a process about to exit. The kernel frees a ring some time later, and until then its files
  // would keep their mount busy. An older kernel may put this off too.
  virtual void forget_all() noexcept = 0;
  // Many reads will go to this memory, which outlives them. Call it once at most.
  virtual void pin(std::span<std::byte> memory) noexcept = 0;
};

}  // namespace lamella::os
