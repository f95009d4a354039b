#include "transport/nbd/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <new>
#include <utility>

#include "os/socket.h"

namespace lamella::transport::nbd {
namespace {

constexpr std::size_t kMostPartsPerSend = 256;

bool is_transient(int cause) { return cause == EAGAIN || cause == EINTR; }

Bytes take(Bytes& from, std::size_t most) {
  const Bytes taken = from.first(std::min(most, from.size()));
  from = from.subspan(taken.size());
  return taken;
}

}  // namespace

Connection::Connection(Shared& shared, ConnectionState& state, os::Fd socket)
    : shared_(shared),
      state_(state),
      socket_(std::move(socket)),
      handshake_(shared.endpoint.device, shared.endpoint.name, state.negotiated, handshake_output_),
      transmission_(shared.endpoint.device, shared.pool, [this] { wake(); }) {
  watch_ = shared.endpoint.loop.watch(socket_.get(), watched_events_, [this](std::uint32_t events) {
    readable_ |= (events & (EPOLLIN | EPOLLHUP | EPOLLERR)) != 0;
    writable_ |= (events & (EPOLLOUT | EPOLLHUP | EPOLLERR)) != 0;
    wake();
  });
  state_.phase = handshake_.greet();
  wake();
}

void Connection::advance() noexcept {
  if (!due_) return;
  try {
    if (readable_ && wants_input()) receive();
  } catch (const std::bad_alloc&) {
    end_input();
  }
  transmission_.start_waiting();
  if (writable_ && has_output()) send();
  update_watch();
  due_ = false;
  if (transmission_.can_start() || (writable_ && has_output())) wake();
}

void Connection::hang_up() noexcept {
  // Bytes already in the socket can still be read, and then it ends.
  ::shutdown(socket_.get(), SHUT_RDWR);
  end_output();
  wake();
}

bool Connection::has_client() const noexcept { return !os::peer_has_closed(socket_.get()); }

bool Connection::finished() const noexcept {
  return state_.phase == Phase::closing && handshake_output_.empty() && transmission_.idle();
}

bool Connection::wants_input() const noexcept {
  return state_.phase != Phase::closing && handshake_output_.empty() && transmission_.wants_more();
}

bool Connection::has_output() const noexcept {
  return !handshake_output_.empty() || transmission_.has_replies();
}

void Connection::update_watch() noexcept {
  std::uint32_t events = 0;
  if (wants_input()) events |= EPOLLIN;
  if (!writable_ && has_output()) events |= EPOLLOUT;
  // A hang-up cannot be masked, and would spin the loop while we wait for the device.
  if (events == 0) events = EPOLLONESHOT;
  if (std::exchange(watched_events_, events) != events) watch_.set_events(events);
}

// The rest of a payload goes straight to its buffer, and whatever follows it to the inbox.
void Connection::receive() {
  readable_ = false;
  Incoming& incoming = state_.incoming;
  std::array<iovec, 2> parts{{{}, {shared_.inbox.data(), shared_.inbox.size()}}};
  if (payload_) {
    parts[0] = {payload_.get() + incoming.payload_received,
                incoming.payload_bytes - incoming.payload_received};
  }
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const ssize_t result = ::recvmsg(socket_.get(), &message, 0);
  if (result <= 0) {
    if (result == 0 || !is_transient(errno)) end_input();
    return;
  }
  const auto received = static_cast<std::size_t>(result);
  const std::size_t direct = std::min(received, parts[0].iov_len);
  incoming.payload_received += direct;
  parse(shared_.inbox.first(received - direct));
}

void Connection::parse(Bytes batch) {
  Incoming& incoming = state_.incoming;
  while (state_.phase != Phase::closing) {
    if (incoming.header_received < header_bytes()) {
      const Bytes part = take(batch, header_bytes() - incoming.header_received);
      std::ranges::copy(part, incoming.header.begin() + incoming.header_received);
      incoming.header_received += part.size();
      if (incoming.header_received < header_bytes()) return;
      begin_payload();
      continue;
    }
    const Bytes part = take(batch, incoming.payload_bytes - incoming.payload_received);
    if (payload_) std::memcpy(payload_.get() + incoming.payload_received, part.data(), part.size());
    incoming.payload_received += part.size();
    if (incoming.payload_received < incoming.payload_bytes) return;
    end_message();
  }
}

std::size_t Connection::header_bytes() const noexcept {
  if (state_.phase == Phase::requests) return kRequestHeaderBytes;
  return state_.phase == Phase::options ? kOptionHeaderBytes : kClientFlagsBytes;
}

// After a wrong magic number or an absurd length there is no telling where the next message starts.
void Connection::begin_payload() {
  Incoming& incoming = state_.incoming;
  bool acceptable = true;
  if (state_.phase == Phase::requests) {
    const auto header = RequestHeader::decode(incoming.header);
    incoming.payload_bytes = header.type == CommandType::write ? header.length : 0;
    acceptable = header.magic == kRequestMagic && incoming.payload_bytes <= kLargestPayload;
  } else if (state_.phase == Phase::options) {
    const auto header = OptionHeader::decode(incoming.header);
    incoming.payload_bytes = header.length;
    acceptable = header.magic == kOptionMagic && header.length <= Handshake::kLargestOption;
  }
  if (!acceptable) {
    end_input();
  } else if (incoming.payload_bytes > 0) {
    payload_ = shared_.pool.take(incoming.payload_bytes);
    if (!payload_ && state_.phase == Phase::options) end_input();
  }
}

void Connection::end_message() {
  const Incoming& incoming = state_.incoming;
  Buffer payload = std::move(payload_);
  if (state_.phase == Phase::client_flags) {
    state_.phase = handshake_.take_client_flags(incoming.header);
  } else if (state_.phase == Phase::options) {
    state_.phase = handshake_.take_option(OptionHeader::decode(incoming.header).option,
                                          {payload.get(), incoming.payload_bytes});
  } else if (const auto header = RequestHeader::decode(incoming.header);
             header.type == CommandType::disconnect) {
    end_input();
  } else {
    transmission_.add(header, state_.negotiated, std::move(payload));
  }
  state_.incoming = {};
}

// A message cut short has no effect.
void Connection::end_input() noexcept {
  state_.phase = Phase::closing;
  payload_.reset();
}

void Connection::send() noexcept {
  std::array<iovec, kMostPartsPerSend> parts;  // NOLINT(*-member-init): filled as far as used.
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = 1};
  const bool negotiating = !handshake_output_.empty();
  if (negotiating) {
    parts[0] = {handshake_output_.data(), handshake_output_.size()};
  } else {
    message.msg_iovlen = transmission_.gather_replies(parts);
  }
  const ssize_t sent = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  if (sent < 0 && is_transient(errno)) {
    writable_ = false;
  } else if (sent < 0) {
    end_output();
  } else if (negotiating) {
    handshake_output_.erase(handshake_output_.begin(), handshake_output_.begin() + sent);
    handshake_output_.shrink_to_fit();
  } else {
    transmission_.mark_sent(static_cast<std::size_t>(sent));
  }
}

void Connection::end_output() noexcept {
  writable_ = true;  // Whatever the handshake still says fails at once.
  handshake_output_.clear();
  transmission_.discard_replies();
}

}  // namespace lamella::transport::nbd
