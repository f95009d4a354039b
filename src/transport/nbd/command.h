#pragma once
#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <utility>

#include "block/device.h"
#include "transport/nbd/buffer_pool.h"
#include "transport/nbd/state.h"
#include "transport/nbd/wire.h"

namespace lamella::transport::nbd {

// One NBD request: its checks, its form as a device request, and its reply.
class Command : public block::Request {
 public:
  // `payload` is a write's data. Without it a write fails for lack of memory.
  Command(const RequestHeader& header, Negotiated negotiated, Buffer payload) noexcept
      : header_(header), negotiated_(negotiated), buffer_(std::move(payload)) {}
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;

  // Whether the reply is all that comes of it.
  bool only_asks() const noexcept;
  std::size_t held_bytes() const noexcept { return capacity_of(buffer_); }

  // Makes it ready to submit, unless it returns the error to answer with.
  Errno prepare(const block::Device& device, BufferPool& pool) noexcept;
  Errno error_for(block::IoStatus status) const noexcept;
  // Builds the reply, and frees whatever that does not need.
  void conclude(Errno error) noexcept;
  // The reply's header and its payload, which may be empty.
  std::array<iovec, 2> reply() noexcept {
    return {{{reply_header_.data(), reply_header_bytes_}, reply_payload_}};
  }

 protected:
  ~Command() = default;

 private:
  static constexpr std::size_t kLongestReplyHeader = 28;

  Errno check(const block::Device& device) const noexcept;
  std::uint16_t allowed_flags() const noexcept;
  std::uint32_t encode_extents() noexcept;
  template <typename... Fields>
  void set_reply_header(Fields... fields) noexcept;
  template <typename... Fields>
  void set_chunk_header(Chunk type, Fields... fields) noexcept;

  RequestHeader header_;
  Negotiated negotiated_;
  Buffer buffer_;
  iovec transfer_{};
  std::array<std::byte, kLongestReplyHeader> reply_header_{};
  std::size_t reply_header_bytes_ = 0;
  iovec reply_payload_{};
};

}  // namespace lamella::transport::nbd
