// The C functions. They check what C cannot, and turn exceptions into a status and a message.
#include <lamella/lamella.h>

#include <array>
#include <new>

#include "library/embedded_disk.h"
#include "library/parked_child.h"
#include "os/error.h"
#include "os/guarded_copy.h"

// NOLINTBEGIN(readability-identifier-naming)
struct lamella_disk : lamella::library::EmbeddedDisk {
  using EmbeddedDisk::EmbeddedDisk;
};

struct lamella_memory : lamella::library::ParkedChild {
  using ParkedChild::ParkedChild;
};
// NOLINTEND(readability-identifier-naming)

namespace lamella::library {
namespace {

// Not a string, so that a lack of memory can be reported too.
thread_local std::array<char, 1024> last_message{};

// The host's signals are its own until it says otherwise.
[[gnu::constructor]] void leave_sigbus_alone() { os::allow_guarded_copy(false); }

lamella_status report(lamella_status status, std::string_view message) noexcept {
  last_message[message.copy(last_message.data(), last_message.size() - 1)] = '\0';
  return status;
}

lamella_status status_for(ErrorCode code) noexcept {
  switch (code) {
    case ErrorCode::invalid:
      return LAMELLA_INVALID;
    case ErrorCode::not_found:
      return LAMELLA_NOT_FOUND;
    case ErrorCode::exists:
      return LAMELLA_EXISTS;
    case ErrorCode::busy:
      return LAMELLA_BUSY;
    case ErrorCode::unsupported:
      return LAMELLA_UNSUPPORTED;
    case ErrorCode::damaged:
      return LAMELLA_DAMAGED;
    default:
      return LAMELLA_FAILED;
  }
}

lamella_status report(std::optional<block::IoStatus> outcome) noexcept {
  if (!outcome) {
    return report(LAMELLA_DETACHED, "the disk was detached by force; close it and open it again");
  }
  switch (*outcome) {
    case block::IoStatus::ok:
      return LAMELLA_OK;
    case block::IoStatus::out_of_range:
      return report(LAMELLA_OUT_OF_RANGE,
                    "the request reaches past the end of the disk; see lamella_size()");
    case block::IoStatus::read_only:
      return report(LAMELLA_READ_ONLY, "an image or a snapshot never changes; open a fork of it");
    case block::IoStatus::no_space:
      return report(LAMELLA_NO_SPACE, "the root's file system is full; free some space");
    case block::IoStatus::io_error:
      break;
  }
  return report(LAMELLA_IO_ERROR, "the host's disk or the store failed; see 'lamella status'");
}

template <typename Call>
lamella_status guarded(Call call) noexcept {
  try {
    return call();
  } catch (const Error& error) {
    return report(status_for(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return report(LAMELLA_FAILED, "the process is out of memory; free some");
  } catch (const std::exception& error) {
    return report(LAMELLA_FAILED, error.what());
  }
}

template <typename Value>
Value* required(Value* pointer, std::string_view name) {
  if (pointer == nullptr) fail(ErrorCode::invalid, "the argument '{}' is NULL; pass one", name);
  return pointer;
}

std::optional<std::string> optional_text(const char* text, std::string_view name) {
  if (text == nullptr) return std::nullopt;
  if (*text == '\0')
    fail(ErrorCode::invalid, "the argument '{}' is empty; pass NULL for none", name);
  return text;
}

lamella_status submit(lamella_disk* disk, block::Operation operation, std::uint64_t offset,
                      std::uint64_t length, os::Buffers buffers = {}) {
  return report(required(disk, "disk")->gate().run(operation, offset, length, buffers));
}

lamella_status transfer(lamella_disk* disk, block::Operation operation, std::uint64_t offset,
                        const iovec* parts, std::size_t count) noexcept {
  return guarded([&] {
    const os::Buffers buffers{count > 0 ? required(parts, "parts") : nullptr, count};
    std::uint64_t length = 0;
    for (const iovec& part : buffers) {
      if (part.iov_len > 0) required(part.iov_base, "buffer");
      if (__builtin_add_overflow(length, part.iov_len, &length)) {
        return report(block::IoStatus::out_of_range);
      }
    }
    return submit(disk, operation, offset, length, buffers);
  });
}

}  // namespace
}  // namespace lamella::library

using namespace lamella;
using namespace lamella::library;

const char* lamella_version() { return LAMELLA_VERSION; }

const char* lamella_error_message() { return last_message.data(); }

lamella_status lamella_open(const char* root, const char* ref, lamella_disk** disk) {
  return guarded([&] {
    *required(disk, "disk") = nullptr;
    *disk = new lamella_disk{optional_text(root, "root"), required(ref, "ref")};
    return LAMELLA_OK;
  });
}

lamella_status lamella_close(lamella_disk* disk) {
  const std::unique_ptr<lamella_disk> owned{disk};
  return guarded([&] {
    if (!owned || owned->close()) return LAMELLA_OK;
    return report(LAMELLA_IO_ERROR,
                  "the last flush failed; what was written since the one before may be lost");
  });
}

uint64_t lamella_size(const lamella_disk* disk) {
  return disk != nullptr ? disk->gate().size() : 0;
}

int lamella_is_read_only(const lamella_disk* disk) {
  return disk != nullptr && disk->gate().read_only() ? 1 : 0;
}

lamella_status lamella_read(lamella_disk* disk, uint64_t offset, void* buffer, size_t length) {
  const iovec part{buffer, length};
  return transfer(disk, block::Operation::read, offset, &part, 1);
}

lamella_status lamella_write(lamella_disk* disk, uint64_t offset, const void* buffer,
                             size_t length) {
  const iovec part{const_cast<void*>(buffer), length};
  return transfer(disk, block::Operation::write, offset, &part, 1);
}

lamella_status lamella_readv(lamella_disk* disk, uint64_t offset, const iovec* parts,
                             size_t count) {
  return transfer(disk, block::Operation::read, offset, parts, count);
}

lamella_status lamella_writev(lamella_disk* disk, uint64_t offset, const iovec* parts,
                              size_t count) {
  return transfer(disk, block::Operation::write, offset, parts, count);
}

lamella_status lamella_flush(lamella_disk* disk) {
  return guarded([&] { return submit(disk, block::Operation::flush, 0, 0); });
}

lamella_status lamella_discard(lamella_disk* disk, uint64_t offset, uint64_t length) {
  return guarded([&] { return submit(disk, block::Operation::zero, offset, length); });
}

lamella_status lamella_snapshot(lamella_disk* disk, const char* name) {
  return guarded([&] {
    if (!required(disk, "disk")->gate().is_open()) return report(std::nullopt);
    if (disk->gate().read_only()) return report(block::IoStatus::read_only);
    disk->snapshot(required(name, "name"));
    return LAMELLA_OK;
  });
}

void lamella_allow_sigbus_handler() {
  os::prepare_guarded_copy();
  os::allow_guarded_copy(true);
}

lamella_status lamella_memory_freeze(const iovec* regions, size_t count, lamella_memory** memory) {
  return guarded([&] {
    *required(memory, "memory") = nullptr;
    if (count == 0) fail(ErrorCode::invalid, "no region is given; give at least one");
    *memory = new lamella_memory{os::Buffers{required(regions, "regions"), count}};
    return LAMELLA_OK;
  });
}

lamella_status lamella_memory_store(lamella_memory* memory, const char* root, const char* name,
                                    const char* base, const char* tenant, uint64_t* stored_bytes) {
  return guarded([&] {
    const DaemonLink daemon{optional_text(root, "root")};
    const MemoryNames names{required(name, "name"), optional_text(base, "base"),
                            optional_text(tenant, "tenant")};
    const os::Fd stream = required(memory, "memory")->read();
    const std::uint64_t stored = daemon.store_memory(stream.get(), memory->size(), names);
    if (stored_bytes != nullptr) *stored_bytes = stored;
    return LAMELLA_OK;
  });
}

void lamella_memory_release(lamella_memory* memory) { delete memory; }
