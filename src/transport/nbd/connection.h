#pragma once
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "os/event_loop.h"
#include "os/fd.h"
#include "transport/nbd/buffer_pool.h"
#include "transport/nbd/handshake.h"
#include "transport/nbd/state.h"
#include "transport/nbd/transmission.h"
#include "transport/server.h"

namespace lamella::transport::nbd {

// What all connections of a server use.
struct Shared {
  const Endpoint& endpoint;
  std::span<std::byte> inbox;
  BufferPool pool;
  // Some connection is due for advance().
  bool has_work = false;
};

// One client's socket: cuts what arrives into messages, and sends the answers. It never blocks, and
// each step makes at most one system call in each direction, so that clients take turns.
class Connection {
 public:
  // Throws Error.
  Connection(Shared& shared, ConnectionState& state, os::Fd socket);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  // Only once it is finished().
  ~Connection() { state_ = {}; }

  // Does one step, if anything has happened since the last.
  void advance() noexcept;
  // Cuts the client off. What it has sent so far still runs.
  void hang_up() noexcept;

  bool has_client() const noexcept;
  bool finished() const noexcept;

 private:
  void wake() noexcept { due_ = shared_.has_work = true; }
  bool wants_input() const noexcept;
  bool has_output() const noexcept;
  void update_watch() noexcept;

  void receive();
  void parse(Bytes batch);
  std::size_t header_bytes() const noexcept;
  void begin_payload();
  void end_message();
  void end_input() noexcept;

  void send() noexcept;
  void end_output() noexcept;

  Shared& shared_;
  ConnectionState& state_;
  os::Fd socket_;
  // Of the message being received. If memory ran out it is null, and the bytes are skipped.
  Buffer payload_;
  std::vector<std::byte> handshake_output_;
  Handshake handshake_;
  Transmission transmission_;

  bool due_ = false;
  bool readable_ = true;
  bool writable_ = true;
  std::uint32_t watched_events_ = EPOLLIN;
  os::EventLoop::Watch watch_;
};

}  // namespace lamella::transport::nbd
