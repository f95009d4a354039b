#pragma once
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstdint>
#include <limits>

namespace lamella::os {

// What this user can still write on the file system of `fd`. One that does not say has no end.
inline std::uint64_t free_bytes_at(int fd) noexcept {
  struct statvfs info{};
  if (::fstatvfs(fd, &info) != 0 || info.f_blocks == 0) {
    return std::numeric_limits<std::uint64_t>::max();
  }
  return (::geteuid() == 0 ? info.f_bfree : info.f_bavail) * info.f_frsize;
}

}  // namespace lamella::os
