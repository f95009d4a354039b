#pragma once
#include <sys/socket.h>
#include <sys/uio.h>

#include <cstdint>
#include <span>

#include "transport/state_file.h"

namespace lamella::transport {

// How many bytes have moved through one direction of a stream socket. It belongs in the state file.
//
// A process that is killed never sees what its last system call returned. But recvmmsg and sendmmsg
// also write the length into their header, so with that header here the count is always exact.
class StreamPosition {
 public:
  std::uint64_t total() const noexcept { return before_last() + last_.get().header.msg_len; }

  // They return the bytes moved, or -1 and errno. Descriptors that arrive are closed.
  ssize_t receive(int socket, std::span<iovec> parts) noexcept;
  ssize_t send(int socket, std::span<iovec> parts, int descriptor = -1) noexcept;

  // The total before the last call, and whether descriptors came with its bytes.
  std::uint64_t before_last() const noexcept { return last_.get().start; }
  bool last_had_descriptors() const noexcept {
    return (last_.get().header.msg_hdr.msg_flags & MSG_CTRUNC) != 0;
  }

 private:
  struct Transfer {
    std::uint64_t start;
    // Its pointers mean nothing once the call is over.
    mmsghdr header;
  };

  mmsghdr& begin(std::span<iovec> parts) noexcept;

  Committed<Transfer> last_;
};

}  // namespace lamella::transport
