// lamella-ceiling SOCKET FILE: Lamella's vhost-user server over a device that does one memcpy a
// request and keeps no books. It bounds what the engine could reach behind this transport.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>

#include "os/error.h"
#include "os/files.h"
#include "os/mapping.h"
#include "os/socket.h"
#include "os/streaming_copy.h"
#include "transport/vhost_user/server.h"

namespace lamella::bench {
namespace {

class MappedDevice final : public block::Device {
 public:
  explicit MappedDevice(const os::Path& path)
      : file_(os::open_file(path, O_RDWR)),
        mapping_(file_.get(), 0, std::filesystem::file_size(path), os::Access::read_write) {
    // Readahead would make large folios, and a flush writes a dirty folio whole.
    ::madvise(mapping_.data(), mapping_.size(), MADV_RANDOM);
  }

  std::uint64_t size() const noexcept override { return mapping_.size(); }
  bool read_only() const noexcept override { return false; }
  void submit(block::Request& request) noexcept override { request.finish(execute(request)); }
  void expect_reads(std::span<const std::uint64_t> offsets) noexcept override {
    for (const std::uint64_t at : offsets) {
      if (at > size() || size() - at < block::kBlockBytes) continue;
      os::prefetch_lines(mapping_.data() + at, block::kBlockBytes);
    }
  }

 private:
  block::IoStatus execute(const block::Request& request) noexcept {
    using enum block::Operation;
    if (request.operation == flush) return sync();
    if (request.operation != read && request.operation != write) return block::IoStatus::io_error;
    if (request.offset > size() || request.length > size() - request.offset) {
      return block::IoStatus::out_of_range;
    }
    const bool writes = request.operation == write;
    std::byte* at = mapping_.data() + request.offset;
    for (const iovec& part : request.buffers) {
      std::memcpy(writes ? at : part.iov_base, writes ? part.iov_base : at, part.iov_len);
      at += part.iov_len;
    }
    return request.durable ? sync() : block::IoStatus::ok;
  }

  block::IoStatus sync() const noexcept {
    return ::fdatasync(file_.get()) == 0 ? block::IoStatus::ok : block::IoStatus::io_error;
  }

  os::Fd file_;
  os::Mapping mapping_;
};

void serve(const os::Path& socket, const os::Path& file) {
  MappedDevice device{file};
  os::EventLoop loop;
  const os::Fd listener = os::listen_at(socket);
  const os::Fd state = os::make_memory_file("state", 0);
  const transport::Endpoint endpoint{loop, device, listener.get(), state.get(), "ceiling"};
  const auto server = transport::make_vhost_user_server(endpoint);
  std::puts("ready");
  std::fflush(stdout);
  loop.run();
}

}  // namespace
}  // namespace lamella::bench

int main(int count, char** arguments) {
  if (count != 3) {
    std::fputs("usage: lamella-ceiling SOCKET FILE\n", stderr);
    return 2;
  }
  try {
    lamella::bench::serve(arguments[1], arguments[2]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lamella-ceiling: %s\n", error.what());
    return 1;
  }
}
