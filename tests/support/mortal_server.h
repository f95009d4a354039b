#pragma once
#include <atomic>
#include <cstdint>
#include <memory>

#include "os/files.h"
#include "os/mapping.h"
#include "transport/server.h"

namespace lamella::test {

// A transport's server in a process of its own, which is replaced whenever it dies. Its disk is
// shared memory, whose requests finish in any order. Make it before any thread or client.
class MortalServer {
 public:
  using Maker = std::unique_ptr<transport::Server> (*)(const transport::Endpoint&);

  // Shared with the servers.
  struct Controls {
    // Each server that starts meanwhile is killed by a timer, at whatever instruction.
    std::atomic<bool> short_lives;
    // The server crashes on a request at this offset, unless it is 0.
    std::atomic<std::uint64_t> fatal_offset;
    // It crashes when it asks for the disk's size.
    std::atomic<bool> fatal_size;
    // No request finishes.
    std::atomic<bool> holding;
    std::atomic<unsigned> submitted;
    std::atomic<unsigned> deaths;
    std::atomic<pid_t> pid;
  };

  MortalServer(Maker make, bool short_lives);
  MortalServer(const MortalServer&) = delete;
  MortalServer& operator=(const MortalServer&) = delete;
  ~MortalServer();

  const os::Path& socket() const { return socket_; }
  Controls& controls() const { return *reinterpret_cast<Controls*>(shared_.data()); }
  // Waits for a server, and returns once it is dead.
  void kill() const;
  // Waits until the disk has seen this many requests.
  void await_submitted(unsigned count) const;

 private:
  [[noreturn]] void supervise(Maker make) const noexcept;

  os::TemporaryDirectory directory_;
  os::Path socket_ = directory_.path() / "disk.sock";
  os::Mapping shared_;
  os::Fd listener_;
  pid_t supervisor_;
};

}  // namespace lamella::test
