#include "transport/state_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "os/error.h"

namespace lamella::transport {

bool has_layout(int fd, std::uint64_t layout_tag) noexcept {
  std::uint64_t found = 0;
  return ::pread(fd, &found, sizeof found, 0) == sizeof found && found == layout_tag;
}

void extend_state_file(int fd, std::uint64_t bytes) {
  struct stat info{};
  const auto wanted = static_cast<off_t>(bytes);
  if (::fstat(fd, &info) != 0 || (info.st_size < wanted && ::ftruncate(fd, wanted) != 0)) {
    fail_errno("cannot size the transport's state");
  }
}

void release_state_pages(int fd, std::uint64_t from, std::uint64_t to) noexcept {
  if (from >= to) return;
  ::fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(from),
              static_cast<off_t>(to - from));
}

os::Mapping map_state_file(int fd, std::uint64_t layout_tag, std::size_t bytes) {
  extend_state_file(fd, bytes);
  os::Mapping mapping{fd, 0, bytes, os::Access::read_write};
  if (has_layout(fd, layout_tag)) {
    volatile std::byte* const start = mapping.data();
    for (std::size_t at = 0; at < bytes; at += 4096) start[at] = std::byte{start[at]};
    return mapping;
  }
  std::memset(mapping.data(), 0, bytes);
  keep_store_order();
  std::memcpy(mapping.data(), &layout_tag, sizeof layout_tag);
  return mapping;
}

}  // namespace lamella::transport
