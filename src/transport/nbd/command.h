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
  // `buffer` is what the record names. Without it a write fails for lack of memory.
  Command(Record& record, Negotiated negotiated, Buffer buffer) noexcept
      : record_(record),
        header_(record.header),
        negotiated_(negotiated),
        buffer_(std::move(buffer)) {}
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;

  Record& record() const noexcept { return record_; }
  // Whether the reply is all that comes of it.
  bool only_asks() const noexcept;
  std::size_t held_bytes() const noexcept { return place_of(buffer_).capacity; }

  // Makes it ready to submit, unless it returns the error to answer with.
  Errno prepare(const block::Device& device, BufferPool& pool) noexcept;
  Errno error_for(block::IoStatus status) const noexcept;
  // Builds the reply in the record, and frees whatever that does not need.
  void conclude(Errno error) noexcept;
  // The reply's header and its payload, which may be empty.
  std::array<iovec, 2> reply() noexcept {
    return {{{record_.reply_header.data(), record_.reply_header_bytes},
             {buffer_.get(), record_.reply_payload_bytes}}};
  }

 protected:
  ~Command() = default;

 private:
  Errno check(const block::Device& device) const noexcept;
  std::uint16_t allowed_flags() const noexcept;
  std::uint32_t encode_extents() noexcept;
  template <typename... Fields>
  void set_reply_header(Fields... fields) noexcept;
  template <typename... Fields>
  void set_chunk_header(Chunk type, Fields... fields) noexcept;

  Record& record_;
  const RequestHeader& header_;
  Negotiated negotiated_;
  Buffer buffer_;
  iovec transfer_{};
};

}  // namespace lamella::transport::nbd
