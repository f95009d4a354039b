#include "api/http.h"

#include <sys/socket.h>

#include <array>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <limits>

#include "os/error.h"
#include "os/socket.h"

namespace lamella::api {
namespace {

namespace http = boost::beast::http;

constexpr std::size_t kLargestRequestBytes = std::size_t{16} << 20;

// Feeds the parser until the message ends.
template <typename Parser, typename AfterEach>
Arrival parse_from(int socket, Parser& parser, ErrorCode if_malformed, AfterEach after_each,
                   os::Fd* descriptor = nullptr) {
  parser.eager(true);
  std::string unparsed;
  std::array<char, 16384> chunk{};
  boost::beast::error_code error;
  while (!parser.is_done() && (!error || error == http::error::need_more)) {
    std::vector<os::Fd> fds;
    const ssize_t got = os::receive_with_fds(socket, std::as_writable_bytes(std::span(chunk)), fds);
    if (descriptor != nullptr && !fds.empty()) *descriptor = std::move(fds[0]);
    if (got < 0 && errno != ECONNRESET) fail_errno("cannot read from the API socket");
    if (got <= 0) {
      // A Unix socket is reset only if its peer closes without having read everything.
      if (!parser.got_some()) return got < 0 ? Arrival::unread : Arrival::nothing;
      parser.put_eof(error);
      break;
    }
    unparsed.append(chunk.data(), static_cast<std::size_t>(got));
    error = {};
    while (!error && !unparsed.empty() && !parser.is_done()) {
      unparsed.erase(0, parser.put(boost::asio::buffer(unparsed), error));
    }
    after_each();
  }
  if (error) fail(if_malformed, "the HTTP message is not valid: {}; try again", error.message());
  return Arrival::whole;
}

bool send_all(int socket, std::string_view bytes, int descriptor = -1) {
  for (std::span fds(&descriptor, descriptor < 0 ? 0 : 1); !bytes.empty(); fds = {}) {
    const ssize_t sent = os::send_with_fds(socket, std::as_bytes(std::span(bytes)), fds);
    if (sent < 0) return false;
    bytes.remove_prefix(static_cast<std::size_t>(sent));
  }
  return true;
}

}  // namespace

std::optional<HttpRequest> read_request(int socket) {
  http::request_parser<http::string_body> parser;
  parser.body_limit(kLargestRequestBytes);
  os::Fd descriptor;
  if (parse_from(socket, parser, ErrorCode::invalid, [] {}, &descriptor) != Arrival::whole)
    return std::nullopt;
  auto& request = parser.get();
  return HttpRequest{std::string{request.method_string()}, std::string{request.target()},
                     std::string{request[http::field::accept]}, std::move(request.body()),
                     std::move(descriptor)};
}

bool write_request(int socket, const HttpRequest& request) {
  return send_all(socket,
                  fmt::format("{} {} HTTP/1.1\r\nHost: lamella\r\nAccept: {}\r\n"
                              "Content-Type: {}\r\nContent-Length: {}\r\n\r\n{}",
                              request.method, request.target, request.accept, kJsonType,
                              request.body.size(), request.body),
                  request.descriptor.get());
}

void write_response_head(int socket, unsigned status, std::string_view content_type,
                         std::optional<std::size_t> length) {
  write_body(
      socket,
      fmt::format("HTTP/1.1 {} {}\r\nConnection: close\r\nContent-Type: {}\r\n{}\r\n", status,
                  std::string{http::obsolete_reason(http::int_to_status(status))}, content_type,
                  length ? fmt::format("Content-Length: {}\r\n", *length) : ""));
}

void write_body(int socket, std::string_view bytes) {
  if (!send_all(socket, bytes)) fail(ErrorCode::cancelled, "the API connection closed; try again");
}

Arrival read_response(int socket, const std::function<void(std::string_view)>& on_body) {
  http::response_parser<http::string_body> parser;
  parser.body_limit(std::numeric_limits<std::uint64_t>::max());
  return parse_from(socket, parser, ErrorCode::failed, [&] {
    on_body(parser.get().body());
    parser.get().body().clear();
  });
}

}  // namespace lamella::api
