#pragma once
#include <string>

#include "api/json.h"
#include "host/root.h"
#include "os/progress.h"

namespace lamella::api {

// Talks to a root's daemon, and starts one if none runs, unless LAMELLA_NO_AUTOSTART=1. Calls throw
// the daemon's Error.
class Client {
 public:
  // A daemon that was started on demand writes JSON here: an error, or true once it serves.
  static constexpr int kReportDescriptor = 3;

  // Gets the bytes that a route sends ahead of its answer.
  using OnBytes = std::function<void(std::string_view)>;

  explicit Client(host::Root root) : root_(std::move(root)) {}

  bool daemon_is_running() const { return static_cast<bool>(try_connect()); }
  Json get(const std::string& target) const;
  // The daemon gets a copy of `descriptor`, if there is one.
  Json post(const std::string& target, const Json& body, const Progress& progress = {},
            const OnBytes& on_bytes = {}, int descriptor = -1) const;

 private:
  os::Fd try_connect() const;
  os::Fd connect() const;
  void start_daemon() const;
  Json exchange(const std::string& method, const std::string& target, const std::string& body,
                const Progress& progress, const OnBytes& on_bytes = {}, int descriptor = -1) const;

  host::Root root_;
};

}  // namespace lamella::api
