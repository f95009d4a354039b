#pragma once
#include <poll.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "vm/protocol.h"

namespace lamella::vm {

// Frames over a borrowed non-blocking descriptor, in bounded memory. The process must ignore or
// block SIGPIPE. Calls throw ProtocolError if the peer misbehaves.
class Channel {
 public:
  explicit Channel(int fd) : fd_(fd) {}

  // These only queue the frame.
  void send(FrameKind kind, std::string_view payload = {}, Stream stream = Stream::input);
  void send(FrameKind kind, std::uint32_t number, Stream stream = Stream::input);

  pollfd wanted() const;
  // Writes and reads what it can without blocking. Call receive() until it is empty before the
  // next transfer.
  void transfer();
  std::optional<Frame> receive();
  // Blocks until the queue is written or the peer has gone.
  void flush();
  // Whether the peer has gone and all that it sent has been read.
  bool closed() const { return closed_; }

 private:
  void write_queued();

  int fd_;
  std::string outgoing_;
  std::string incoming_;
  bool closed_ = false;
};

}  // namespace lamella::vm
