#pragma once
#include <functional>
#include <string>

#include "api/json.h"
#include "host/host.h"
#include "os/progress.h"

namespace lamella::api {

struct Call {
  host::Host& host;
  const Json& body;
  pid_t caller;
  Progress progress;
  // Ends the daemon once the calls under way have been answered.
  std::function<void()> end_daemon;
  // What came with the request as SCM_RIGHTS, borrowed, or -1.
  int descriptor = -1;
  // Sends bytes ahead of the answer, at the pace of the caller.
  std::function<void(std::string_view)> send_bytes;
};

struct Route {
  std::string_view method;
  std::string_view target;
  Json (*handle)(const Call&);
};

// Carries out one request. Throws Error.
Json route(const std::string& method, const std::string& target, const Call& call);

}  // namespace lamella::api
