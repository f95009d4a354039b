#include "api/server.h"

#include <poll.h>
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "api/error_text.h"
#include "api/http.h"
#include "api/routes.h"
#include "os/error_code.h"
#include "os/socket.h"

namespace lamella::api {
namespace {

using namespace std::chrono_literals;

constexpr auto kProgressInterval = 100ms;
// For a peer to send or take the next bytes.
constexpr timeval kPatience{.tv_sec = 60};
constexpr int kDeepestJson = 16;

unsigned status_for(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid:
      return 400;
    case ErrorCode::not_found:
      return 404;
    case ErrorCode::exists:
    case ErrorCode::busy:
    case ErrorCode::cancelled:
      return 409;
    case ErrorCode::unsupported:
      return 422;
    case ErrorCode::damaged:
    case ErrorCode::failed:
      break;
  }
  return 500;
}

Json parse_body(const std::string& text) {
  if (text.empty()) return Json::object();
  const auto shallow = [](int depth, Json::parse_event_t, const Json&) {
    if (depth > kDeepestJson) fail(ErrorCode::invalid, "the body nests too deeply; check it");
    return true;
  };
  Json body = Json::parse(text, shallow, false);
  if (body.is_discarded()) fail(ErrorCode::invalid, "the body is not valid JSON; check it");
  return body;
}

// One request and its answer.
class Exchange {
 public:
  explicit Exchange(int socket) : socket_(socket) {}

  void serve(host::Host& host, const std::function<void()>& end_daemon) {
    try {
      const auto request = read_request(socket_);
      if (!request) return;
      const ucred peer = os::peer_of(socket_);
      if (peer.uid != ::geteuid() && peer.uid != 0) {
        fail(ErrorCode::unsupported, "this root belongs to another user; use your own with --root");
      }
      wants_progress_ = request->accept == kStreamType;
      const Json body = parse_body(request->body);
      const auto progress = [this](auto done, auto total) { report(done, total); };
      const auto send_bytes = [this](std::string_view bytes) { stream(bytes); };
      const Call call{host,      body, peer.pid, progress, end_daemon, request->descriptor.get(),
                      send_bytes};
      answer(200, line_of(route(request->method, request->target, call)));
    } catch (const std::exception& error) {
      if (status_for(code_of(error)) == 500) spdlog::error("{}", error.what());
      answer(status_for(code_of(error)), error_text(error));
    }
  }

 private:
  void report(std::uint64_t done, std::uint64_t total) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_report_ && done != total) return;
    next_report_ = now + kProgressInterval;
    if (os::peer_has_closed(socket_)) fail(ErrorCode::cancelled, "it was interrupted; try again");
    if (!wants_progress_) return;
    if (!std::exchange(streaming_, true)) write_response_head(socket_, 200, kStreamType, {});
    write_body(socket_, line_of({{"progress", {{"done_bytes", done}, {"total_bytes", total}}}}));
  }

  // The caller may be a pager, so wait for it without limit, in steps that fit the socket.
  void stream(std::string_view bytes) {
    constexpr std::size_t kStepBytes = std::size_t{64} << 10;
    if (!std::exchange(streaming_, true)) write_response_head(socket_, 200, kStreamType, {});
    while (!bytes.empty()) {
      pollfd event{.fd = socket_, .events = POLLOUT | POLLRDHUP};
      TEMP_FAILURE_RETRY(::poll(&event, 1, -1));
      if (event.revents != POLLOUT) fail(ErrorCode::cancelled, "it was interrupted; try again");
      const std::string_view step = bytes.substr(0, kStepBytes);
      write_body(socket_, line_of({{"bytes", step.size()}}).append(step));
      bytes.remove_prefix(step.size());
    }
  }

  void answer(unsigned status, const std::string& line) const try {
    if (!streaming_) write_response_head(socket_, status, kJsonType, line.size());
    write_body(socket_, line);
  } catch (const Error& error) {
    spdlog::debug("nobody waited for the answer: {}", error.what());
  }

  int socket_;
  bool wants_progress_ = false;
  bool streaming_ = false;
  std::chrono::steady_clock::time_point next_report_ =
      std::chrono::steady_clock::now() + kProgressInterval;
};

}  // namespace

Server::Server(os::EventLoop& loop, host::Host& host) : loop_(loop), host_(host) {
  ::unlink(host.root.api_socket().c_str());  // We hold the root's lock, so it is a dead daemon's.
  listener_ = os::listen_at(host.root.api_socket());
  watch_ = loop.watch(listener_.get(), EPOLLIN, [this](std::uint32_t) { accept(); });
}

Server::~Server() {
  for (const Connection& connection : connections_) ::shutdown(connection.socket.get(), SHUT_RD);
}

void Server::accept() {
  os::Fd socket = os::accept_from(listener_.get());
  if (!socket) {
    if (errno == EMFILE) std::this_thread::sleep_for(10ms);  // The client stays in the backlog.
    return;
  }
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    ::setsockopt(socket.get(), SOL_SOCKET, option, &kPatience, sizeof kPatience);
  }
  const auto connection = connections_.insert(connections_.end(), {std::move(socket)});
  try {
    connection->thread = std::jthread{[this, connection] {
      Exchange{connection->socket.get()}.serve(host_,
                                               [this] { loop_.post([this] { loop_.stop(); }); });
      ::shutdown(connection->socket.get(), SHUT_RDWR);
      loop_.post([this, connection] { connections_.erase(connection); });
    }};
  } catch (const std::system_error& error) {
    spdlog::error("cannot serve a client: {}", error.what());
    connections_.erase(connection);
  }
}

}  // namespace lamella::api
