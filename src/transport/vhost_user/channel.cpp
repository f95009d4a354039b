#include "transport/vhost_user/channel.h"

#include <algorithm>

#include "os/error.h"
#include "os/socket.h"

namespace lamella::transport::vhost_user {

std::span<const std::byte> Message::bytes(std::size_t offset, std::size_t count) const {
  if (offset + count > header.payload_bytes) {
    fail(ErrorCode::invalid, "message {} is too short", header.id);
  }
  return std::span{payload}.subspan(offset, count);
}

os::Fd Message::take_only_fd() {
  if (fds.size() != 1) {
    fail(ErrorCode::invalid, "message {} carries {} descriptors, not 1", header.id, fds.size());
  }
  return std::move(fds.front());
}

// Never beyond this message, or the next one's descriptors would arrive with it.
std::span<std::byte> Channel::missing_bytes() {
  if (received_ < sizeof(Header)) {
    return std::as_writable_bytes(std::span{&message_.header, 1}).subspan(received_);
  }
  const Header& header = message_.header;
  if ((header.flags & Header::kVersionMask) != Header::kVersion ||
      header.payload_bytes > kLargestPayload) {
    fail(ErrorCode::invalid, "it does not speak vhost-user");
  }
  return std::span{message_.payload}
      .first(header.payload_bytes)
      .subspan(received_ - sizeof(Header));
}

Channel::Input Channel::receive() {
  for (auto missing = missing_bytes(); !missing.empty(); missing = missing_bytes()) {
    const ssize_t got = os::receive_with_fds(fd(), missing, message_.fds);
    if (got < 0 && errno == EAGAIN) return Input::none_yet;
    if (got == 0 || (got < 0 && errno == ECONNRESET)) return Input::closed;
    if (got < 0) fail_errno("cannot receive its message");
    if (message_.fds.size() > TableHeader::kMostRegions) {
      fail(ErrorCode::invalid, "a message carries too many descriptors");
    }
    received_ += static_cast<std::size_t>(got);
  }
  return Input::message;
}

void Channel::consume() {
  message_.header = {};
  message_.fds.clear();
  received_ = 0;
  answered_ = false;
}

void Channel::reply_bytes(std::span<const std::byte> payload, std::span<const int> fds) {
  ensure(payload.size() <= kLargestPayload);
  answered_ = true;
  const Header header{message_.header.id, Header::kVersion | Header::kReply,
                      static_cast<std::uint32_t>(payload.size())};
  std::array<std::byte, sizeof header + kLargestPayload> buffer{};
  std::memcpy(buffer.data(), &header, sizeof header);
  std::ranges::copy(payload, buffer.begin() + sizeof header);
  const auto whole = std::span{buffer}.first(sizeof header + payload.size());
  if (os::send_with_fds(fd(), whole, fds) != std::ssize(whole)) {
    fail(ErrorCode::failed, "it left, or does not read its replies");
  }
}

void Channel::acknowledge(bool succeeded) {
  if (answered_ || (message_.header.flags & Header::kNeedsReply) == 0) return;
  reply(std::uint64_t{succeeded ? 0U : 1U});
}

bool send_config_change(int backend_socket) noexcept {
  const Header header{kConfigChangeId, Header::kVersion, 0};
  const auto bytes = std::as_bytes(std::span{&header, 1});
  return os::send_with_fds(backend_socket, bytes, {}, MSG_DONTWAIT) == std::ssize(bytes);
}

}  // namespace lamella::transport::vhost_user
