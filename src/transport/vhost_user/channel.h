#pragma once
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "os/fd.h"
#include "transport/vhost_user/wire.h"

namespace lamella::transport::vhost_user {

// One message from the front end. Asking for more than it holds throws Error.
struct Message {
  Header header{};
  std::array<std::byte, kLargestPayload> payload{};
  std::vector<os::Fd> fds;

  MessageId id() const { return MessageId{header.id}; }
  std::span<const std::byte> bytes(std::size_t offset, std::size_t count) const;
  template <typename T>
  T read(std::size_t offset = 0) const {
    T value;
    std::memcpy(&value, bytes(offset, sizeof value).data(), sizeof value);
    return value;
  }
  os::Fd take_only_fd();
};

// The control socket. It never waits: a part of a message is kept until the rest arrives.
class Channel {
 public:
  enum class Input : std::uint8_t { message, none_yet, closed };

  // The socket is non-blocking.
  explicit Channel(os::Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  // Reads until message() is whole. It stays so until consume(). Throws Error for bad framing.
  Input receive();
  Message& message() { return message_; }
  void consume();

  // Answers message(). Throws Error if the front end leaves so many answers unread that this one
  // does not fit.
  void reply_bytes(std::span<const std::byte> payload, std::span<const int> fds = {});
  template <typename T>
  void reply(const T& payload, std::span<const int> fds = {}) {
    reply_bytes(std::as_bytes(std::span{&payload, 1}), fds);
  }
  // Reports the outcome, if the message asks for that and has had no other answer.
  void acknowledge(bool succeeded);

 private:
  std::span<std::byte> missing_bytes();

  os::Fd socket_;
  Message message_;
  std::size_t received_ = 0;
  bool answered_ = false;
};

// Asks the front end to read the configuration again. False if the socket did not take it.
bool send_config_change(int backend_socket) noexcept;

}  // namespace lamella::transport::vhost_user
