#pragma once
#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "os/error.h"
#include "support/memory_device.h"
#include "support/vhost_client.h"
#include "transport/server.h"

namespace lamella::test {

inline constexpr std::size_t kDiskBytes = std::size_t{4} << 20;
inline constexpr std::uint8_t kOk = VIRTIO_BLK_S_OK;
inline constexpr std::uint8_t kIoError = VIRTIO_BLK_S_IOERR;
inline constexpr std::uint8_t kUnsupported = VIRTIO_BLK_S_UNSUPP;
inline constexpr std::uint32_t kRead = VIRTIO_BLK_T_IN;
inline constexpr std::uint32_t kWrite = VIRTIO_BLK_T_OUT;
inline constexpr std::uint64_t kAllProtocolFeatures = vhost::kManyQueues | vhost::kReplyAck |
                                                      vhost::kBackendChannel | vhost::kConfig |
                                                      vhost::kInflight | vhost::kMemorySlots;

struct RigOptions {
  bool read_only = false;
  bool unsafe_cache = false;
};

// A server on a thread of its own, over a MemoryDevice that starts out full of random bytes.
class Rig {
 public:
  explicit Rig(RigOptions options = {});
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  const os::Path& socket() const { return socket_; }
  // A client that has started its queues.
  std::unique_ptr<VhostClient> connect(const VhostOptions& options = {}) const;

  // Use `device` and `server` only in there.
  void on_loop(const std::function<void()>& task);
  // Waits until the condition, asked on the loop, holds.
  void await(const std::function<bool()>& condition);
  // Returns once the server has acted on all that was sent before the call.
  void settle();

  void hold_requests();
  void await_held(std::size_t count);
  std::size_t held();
  void release();
  // Lets one held request run, counted from the oldest.
  void release_one(std::size_t index);
  std::size_t clients();
  unsigned durable_writes();
  std::vector<std::byte> disk(std::size_t offset, std::size_t bytes);
  // The logged lines that contain the text.
  std::size_t logged(std::string_view text);

  MemoryDevice device{kDiskBytes};
  std::unique_ptr<transport::Server> server;

 private:
  struct Log;

  os::Path directory_;
  os::Path socket_;
  os::Fd listener_;
  os::Fd state_file_;
  std::unique_ptr<Log> log_;
  os::EventLoop loop_;
  std::thread thread_;
};

std::vector<std::byte> random_bytes(std::size_t count, unsigned seed);
std::vector<std::byte> guest_bytes(VhostClient& client, std::uint64_t address, std::size_t count);
// Copies bytes into new guest memory, and gives their address.
std::uint64_t place(VhostClient& client, std::span<const std::byte> bytes);

// Submits 4 KiB reads in slots `first` to `first + count - 1`. Slot n reads block n.
void submit_reads(VhostClient& client, unsigned first, unsigned count, unsigned queue = 0);
// Waits for `count` requests, expects each to have worked, and gives their slots in order.
std::vector<unsigned> reap(VhostQueue& queue, unsigned count);
// Writes and reads back through one queue, and checks the device too.
void expect_round_trip(Rig& rig, VhostClient& client, unsigned queue = 0);
// Waits for the server to close the connection, skipping any replies.
bool is_dropped(const VhostConnection& connection);

// Links descriptors into a chain from table[0] on.
void write_chain(VhostDescriptor* table, std::span<const VhostDescriptor> descriptors);
// Submits the chain at descriptor 0 and waits for it. Gives the length that the device reports.
std::uint32_t run_head_zero(VhostQueue& queue);

}  // namespace lamella::test
