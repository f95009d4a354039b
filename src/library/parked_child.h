#pragma once
#include <cstdint>
#include <vector>

#include "os/fd.h"
#include "os/storage.h"

namespace lamella::library {

// A forked child that does nothing but hold the regions as they were, and send them when asked. It
// ends with this object, or when the process ends or calls exec.
//
// Threads: any. Calls throw Error.
class ParkedChild {
 public:
  explicit ParkedChild(os::Buffers regions);
  ParkedChild(const ParkedChild&) = delete;
  ParkedChild& operator=(const ParkedChild&) = delete;
  ~ParkedChild();

  std::uint64_t size() const noexcept;
  // A socket on which the regions arrive end to end. It closes early if the child cannot go on.
  // The child serves one such reader after another.
  os::Fd read() const;

 private:
  std::vector<iovec> regions_;
  os::Fd requests_;
  pid_t pid_ = 0;
  os::Fd process_;
};

}  // namespace lamella::library
