#include "os/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "os/error.h"

namespace lamella::os {

Mapping::Mapping(int fd, std::uint64_t offset, std::size_t bytes, Access access) : bytes_(bytes) {
  const int protection = access == Access::read_write ? PROT_READ | PROT_WRITE : PROT_READ;
  void* start = ::mmap(nullptr, bytes, protection, MAP_SHARED, fd, static_cast<off_t>(offset));
  if (start == MAP_FAILED) fail_errno("cannot map {} bytes", bytes);
  start_ = static_cast<std::byte*>(start);
}

Mapping::~Mapping() {
  if (start_ != nullptr) ::munmap(start_, bytes_);
}

Fd make_memory_file(const char* name, std::size_t bytes) {
  Fd fd{::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  if (!fd || ::ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    fail_errno("cannot create shared memory for {}", name);
  }
  return fd;
}

}  // namespace lamella::os
