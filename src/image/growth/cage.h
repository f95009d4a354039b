#pragma once
#include "os/confinement.h"
#include "os/files.h"

namespace lamella::image {

// Confines a program of e2fsprogs that parses what a guest has written. It has no capability, no
// socket and no other process. Where the kernel has Landlock, it can also write no file but one,
// and read none but the system's own.
class Cage {
 public:
  // Throws Error.
  Cage(const os::Path& program, int file);

  // For between fork and exec. False, with errno set, if it failed.
  bool enter() const noexcept;

 private:
  os::Fd ruleset_;
  os::SystemCallFilter filter_;
};

}  // namespace lamella::image
