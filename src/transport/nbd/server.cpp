#include "transport/nbd/server.h"

#include <malloc.h>

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "os/socket.h"
#include "transport/nbd/connection.h"
#include "transport/nbd/state.h"
#include "transport/state_file.h"

namespace lamella::transport {
namespace nbd {
namespace {

constexpr int kMostAcceptsPerTurn = 16;

// Descriptors and completions only mark a connection as due. It is served in poll(), once a turn,
// so that all replies of that turn leave in one system call.
class NbdServer final : public Server, private os::Poller {
 public:
  explicit NbdServer(const Endpoint& endpoint)
      : endpoint_(endpoint), state_(endpoint.state_file), shared_{endpoint_, state_->inbox} {
    // Edge-triggered, or a client that cannot be accepted for lack of descriptors would spin the
    // loop. It gets another try when a connection ends.
    listener_watch_ = endpoint_.loop.watch(endpoint_.listener, EPOLLIN | EPOLLET,
                                           [this](std::uint32_t) { may_accept_ = true; });
    endpoint_.loop.add_poller(*this);
  }
  NbdServer(const NbdServer&) = delete;
  NbdServer& operator=(const NbdServer&) = delete;
  ~NbdServer() override { endpoint_.loop.remove_poller(*this); }

  std::size_t clients() override {
    accept_waiting(SOMAXCONN);
    return std::ranges::count_if(connections_, &Connection::has_client);
  }

  // NBD has no way to tell a client. New connections see the new size.
  void capacity_changed() override {}

  void stop(std::function<void()> stopped) override {
    stopping_ = true;
    stopped_ = std::move(stopped);
    listener_watch_ = {};
    for (const auto& connection : connections_) connection->hang_up();
    shared_.has_work = true;
  }

 private:
  // Never reports work: that would make the loop spin, and look at sockets less often.
  bool poll() override {
    if (may_accept_) accept_waiting(kMostAcceptsPerTurn);
    if (!std::exchange(shared_.has_work, false)) return false;
    for (const auto& connection : connections_) connection->advance();
    remove_finished();
    if (stopped_ && connections_.empty()) endpoint_.loop.post(std::exchange(stopped_, nullptr));
    return false;
  }

  bool prepare_to_sleep() override { return !shared_.has_work && !may_accept_; }

  void accept_waiting(int most) noexcept {
    may_accept_ = !stopping_;
    for (; may_accept_ && most > 0; --most) {
      os::Fd socket = os::accept_from(endpoint_.listener, SOCK_NONBLOCK);
      may_accept_ = static_cast<bool>(socket);
      if (socket) admit(std::move(socket));
    }
  }

  // A client for which there is no room finds its socket closed.
  void admit(os::Fd socket) noexcept {
    const auto slot =
        std::ranges::find(state_->connections, Phase::unused, &ConnectionState::phase);
    if (slot == state_->connections.end()) return;
    try {
      connections_.push_back(std::make_unique<Connection>(shared_, *slot, std::move(socket)));
    } catch (const std::exception&) {
      return;
    }
    // One that has already left must not take the room of those behind it.
    connections_.back()->advance();
    if (connections_.back()->finished()) connections_.pop_back();
  }

  void remove_finished() noexcept {
    if (std::erase_if(connections_, [](const auto& one) { return one->finished(); }) == 0) return;
    may_accept_ = true;
    ::malloc_trim(0);  // Its queues may have been long.
  }

  Endpoint endpoint_;
  StateFile<State> state_;
  Shared shared_;
  std::vector<std::unique_ptr<Connection>> connections_;
  os::EventLoop::Watch listener_watch_;
  bool may_accept_ = false;
  bool stopping_ = false;
  std::function<void()> stopped_;
};

}  // namespace
}  // namespace nbd

std::unique_ptr<Server> make_nbd_server(const Endpoint& endpoint) {
  return std::make_unique<nbd::NbdServer>(endpoint);
}

}  // namespace lamella::transport
