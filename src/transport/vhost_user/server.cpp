#include "transport/vhost_user/server.h"

#include <algorithm>
#include <utility>

#include "os/error.h"
#include "os/socket.h"
#include "transport/state_file.h"
#include "transport/vhost_user/session.h"

namespace lamella::transport {
namespace vhost_user {
namespace {

// Edge-triggered, so that a connection that cannot be accepted does not keep the loop spinning.
constexpr std::uint32_t kListenerEvents = EPOLLIN | EPOLLET;
constexpr unsigned kAcceptsPerTurn = 64;

class VhostUserServer final : public Server, private os::Poller {
 public:
  explicit VhostUserServer(const Endpoint& endpoint)
      : endpoint_(endpoint),
        state_(endpoint.state_file),
        log_(endpoint.name),
        listener_watch_(endpoint.loop.watch(endpoint.listener, kListenerEvents,
                                            [this](std::uint32_t) { update_clients(); })) {
    endpoint_.loop.add_poller(*this);
  }
  ~VhostUserServer() override { endpoint_.loop.remove_poller(*this); }

  std::size_t clients() override {
    update_clients();
    return connected();
  }

  void capacity_changed() override {
    for (const auto& session : sessions_) session->announce_capacity();
  }

  void stop(std::function<void()> stopped) override {
    stopping_ = true;
    stopped_ = std::move(stopped);
    listener_watch_ = {};
    waiting_.clear();
    for (const auto& session : sessions_) session->close();
    report_if_stopped();
  }

 private:
  bool poll() override {
    bool worked = false;
    bool any_ended = false;
    for (const auto& session : sessions_) {
      worked |= session->poll();
      any_ended |= session->ended();
    }
    if (any_ended) [[unlikely]] {
      std::erase_if(sessions_, [](const auto& session) { return session->ended(); });
      update_clients();
      report_if_stopped();
    }
    return worked;
  }

  bool prepare_to_sleep() override {
    return std::ranges::all_of(sessions_, &Session::prepare_to_sleep);
  }

  std::size_t connected() const {
    const auto closing = std::ranges::count_if(sessions_, &Session::closing);
    return sessions_.size() - static_cast<std::size_t>(closing) + waiting_.size();
  }

  void update_clients() {
    if (stopping_) return;
    accept_clients();
    // A newcomer may be the same guest come back, so nothing of the old connection may still be
    // running: it would write to buffers and rings that the new one has taken over.
    if (std::ranges::any_of(sessions_, &Session::closing)) return;
    for (os::Fd& socket : std::exchange(waiting_, {})) open_session(std::move(socket));
  }

  void accept_clients() {
    const std::size_t limit = endpoint_.device.read_only() ? kMostClients : 1;
    for (unsigned accepted = 0; accepted < kAcceptsPerTurn; ++accepted) {
      os::Fd socket = os::accept_from(endpoint_.listener, SOCK_NONBLOCK);
      // After the accept, so that a client that closed and then connected is seen in that order.
      forget_departed();
      if (!socket) return;
      if (os::peer_has_closed(socket.get())) continue;
      if (connected() < limit) {
        waiting_.push_back(std::move(socket));
      } else {
        log_.dropped(limit == 1 ? "the disk has a client already" : "it has too many clients");
      }
    }
    listener_watch_.set_events(kListenerEvents);  // Brings us back for the rest.
  }

  void forget_departed() {
    for (const auto& session : sessions_) session->close_if_abandoned();
    std::erase_if(waiting_, [](const os::Fd& socket) { return os::peer_has_closed(socket.get()); });
  }

  void open_session(os::Fd socket) {
    auto* const slot = std::ranges::find(state_->sessions, false, &SessionState::in_use);
    ensure(slot != state_->sessions.end());
    try {
      sessions_.push_back(std::make_unique<Session>(endpoint_, log_, *slot, std::move(socket)));
    } catch (const Error& error) {
      log_.dropped(error.what());
    }
  }

  void report_if_stopped() {
    if (stopped_ && sessions_.empty()) endpoint_.loop.post(std::exchange(stopped_, nullptr));
  }

  const Endpoint endpoint_;
  StateFile<State> state_;
  ClientLog log_;
  std::vector<std::unique_ptr<Session>> sessions_;
  // Accepted, and to be served once no session is closing.
  std::vector<os::Fd> waiting_;
  os::EventLoop::Watch listener_watch_;
  bool stopping_ = false;
  std::function<void()> stopped_;
};

}  // namespace
}  // namespace vhost_user

std::unique_ptr<Server> make_vhost_user_server(const Endpoint& endpoint) {
  return std::make_unique<vhost_user::VhostUserServer>(endpoint);
}

}  // namespace lamella::transport
