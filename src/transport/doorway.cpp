#include "transport/doorway.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "os/error.h"
#include "os/socket.h"

namespace lamella::transport {
namespace {

constexpr std::uint32_t kKnockEvents = EPOLLIN | EPOLLET;

void accept_and_send(int listener, int to) noexcept {
  if (const os::Fd socket = os::accept_from(listener, SOCK_NONBLOCK)) {
    os::send_with_fds(to, std::array{std::byte{}}, std::array{socket.get()}, MSG_DONTWAIT);
  }
}

void accept_in_child(int listener, int to) noexcept {
  const pid_t child = ::vfork();  // NOLINT(bugprone-unsafe-functions): it only makes system calls.
  if (child == 0) {
    accept_and_send(listener, to);
    ::_exit(0);
  }
  if (child > 0) {
    TEMP_FAILURE_RETRY(::waitpid(child, nullptr, 0));
  } else {
    accept_and_send(listener, to);  // A moment's risk is better than no service.
  }
}

bool has_caller(int listener) noexcept {
  pollfd event{.fd = listener, .events = POLLIN};
  return ::poll(&event, 1, 0) > 0;
}

}  // namespace

Doorway::Doorway(const Endpoint& endpoint, Vault& vault, const std::function<void()>& knocked)
    : listener_(endpoint.listener), vault_(vault) {
  // The last worker may have died between keeping a socket and dropping its arrival.
  if (const os::Fd first = peek_arrival(); first && vault.holds_client(first.get())) drop_arrival();
  unserved_ = vault.end_claims();
  const auto handler = [knocked](std::uint32_t) { knocked(); };
  listener_watch_ = endpoint.loop.watch(listener_, kKnockEvents, handler);
  arrivals_watch_ = endpoint.loop.watch(vault.ends().back, kKnockEvents, handler);
}

KeptFd Doorway::next() noexcept try {
  if (!unserved_.empty()) {
    KeptFd socket = std::move(unserved_.front());
    unserved_.pop_front();
    return socket;
  }
  os::Fd socket = peek_arrival();
  if (!socket && has_caller(listener_)) {
    accept_in_child(listener_, vault_.ends().front);
    socket = peek_arrival();
  }
  if (!socket) return {};
  vault_.tidy();
  KeptFd kept = vault_.keep_client(std::move(socket));
  drop_arrival();
  return kept;
} catch (const std::exception& error) {
  spdlog::warn("a client has to wait: {}", error.what());
  return {};
}

void Doorway::knock_again() { listener_watch_.set_events(kKnockEvents); }

os::Fd Doorway::peek_arrival() const {
  std::array<std::byte, 1> byte{};
  std::vector<os::Fd> fds;
  if (os::receive_with_fds(vault_.ends().back, byte, fds, MSG_PEEK | MSG_DONTWAIT) < 0 &&
      errno != EAGAIN) {
    fail_errno("cannot take its socket");
  }
  return fds.empty() ? os::Fd{} : std::move(fds.front());
}

void Doorway::drop_arrival() const noexcept {
  ::recv(vault_.ends().back, nullptr, 0, MSG_DONTWAIT);
}

}  // namespace lamella::transport
