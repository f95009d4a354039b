#include "vm/channel.h"

#include <unistd.h>

#include <array>
#include <cerrno>

namespace lamella::vm {
namespace {

// Above any command line that Linux accepts, plus the windows of the streams.
constexpr std::size_t kLargestQueue = std::size_t{16} << 20U;
constexpr std::size_t kNumberBytes = 4;

std::string encode(std::uint32_t number) {
  std::string bytes;
  for (std::size_t i = 0; i < kNumberBytes; ++i) bytes += static_cast<char>(number >> (8 * i));
  return bytes;
}

std::uint32_t decode(std::string_view bytes) {
  std::uint32_t number = 0;
  for (std::size_t i = 0; i < kNumberBytes; ++i) {
    number |= std::uint32_t{static_cast<std::uint8_t>(bytes[i])} << (8 * i);
  }
  return number;
}

}  // namespace

std::uint32_t Frame::number() const {
  if (payload.size() != kNumberBytes) throw ProtocolError("a malformed number");
  return decode(payload);
}

void Channel::send(FrameKind kind, std::string_view payload, Stream stream) {
  if (outgoing_.size() > kLargestQueue) throw ProtocolError("frames left unread");
  outgoing_ += {static_cast<char>(kind), static_cast<char>(stream), '\0', '\0'};
  outgoing_ += encode(static_cast<std::uint32_t>(payload.size()));
  outgoing_ += payload;
}

void Channel::send(FrameKind kind, std::uint32_t number, Stream stream) {
  send(kind, encode(number), stream);
}

pollfd Channel::wanted() const {
  return {.fd = closed_ ? -1 : fd_,
          .events = static_cast<short>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT)};
}

void Channel::write_queued() {
  std::size_t done = 0;
  while (done < outgoing_.size()) {
    const ssize_t wrote = ::write(fd_, &outgoing_[done], outgoing_.size() - done);
    if (wrote < 0 && errno != EAGAIN && errno != EINTR) {
      outgoing_.clear();  // The peer has gone, which reading will show after its last frames.
      return;
    }
    if (wrote <= 0) break;
    done += static_cast<std::size_t>(wrote);
  }
  outgoing_.erase(0, done);
}

void Channel::transfer() {
  write_queued();
  static thread_local std::array<char, 65536> chunk;
  while (!closed_ && incoming_.size() < kFrameHeaderBytes + kLargestPayload) {
    const ssize_t got = ::read(fd_, chunk.data(), chunk.size());
    if (got <= 0) {
      closed_ = got == 0 || (errno != EAGAIN && errno != EINTR);
      return;
    }
    incoming_.append(chunk.data(), static_cast<std::size_t>(got));
  }
}

std::optional<Frame> Channel::receive() {
  if (incoming_.size() < kFrameHeaderBytes) return std::nullopt;
  const auto kind = static_cast<FrameKind>(incoming_[0]);
  const auto stream = static_cast<Stream>(incoming_[1]);
  const std::size_t length = decode(std::string_view{incoming_}.substr(kNumberBytes));
  if (kind < FrameKind::hello || kind > FrameKind::directory || stream > Stream::error ||
      incoming_[2] != 0 || incoming_[3] != 0 || length > kLargestPayload) {
    throw ProtocolError("a malformed frame");
  }
  if (incoming_.size() < kFrameHeaderBytes + length) return std::nullopt;
  Frame frame{kind, stream, incoming_.substr(kFrameHeaderBytes, length)};
  incoming_.erase(0, kFrameHeaderBytes + length);
  return frame;
}

void Channel::flush() {
  for (write_queued(); !outgoing_.empty(); write_queued()) {
    pollfd event{.fd = fd_, .events = POLLOUT};
    if (::poll(&event, 1, -1) > 0 && (event.revents & POLLOUT) == 0) return;
  }
}

}  // namespace lamella::vm
