#include "transport/state_file.h"

#include <sys/stat.h>

#include <cstring>

#include "os/error.h"

namespace lamella::transport {

os::Mapping map_state_file(int fd, std::uint64_t layout_tag, std::size_t bytes,
                           Leftovers leftovers) {
  struct stat info{};
  const auto wanted = static_cast<off_t>(bytes);
  if (::fstat(fd, &info) != 0 || (info.st_size < wanted && ::ftruncate(fd, wanted) != 0)) {
    fail_errno("cannot size the transport's state");
  }
  os::Mapping mapping{fd, 0, bytes, os::Access::read_write};
  if (leftovers == Leftovers::keep &&
      std::memcmp(mapping.data(), &layout_tag, sizeof layout_tag) == 0) {
    volatile std::byte* const start = mapping.data();
    for (std::size_t at = 0; at < bytes; at += 4096) start[at] = std::byte{start[at]};
    return mapping;
  }
  // A dead worker's connections closed with it, so what it left describes nothing.
  std::memset(mapping.data(), 0, bytes);
  std::memcpy(mapping.data(), &layout_tag, sizeof layout_tag);
  return mapping;
}

}  // namespace lamella::transport
