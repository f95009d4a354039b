#pragma once
#include <mutex>
#include <optional>

#include "catalog/catalog.h"
#include "host/chore.h"
#include "worker/limits.h"

namespace lamella::host {

struct Host;

// What is absent stays as it is, and zero lifts a limit.
struct LimitChange {
  std::optional<std::uint64_t> host_bytes;
  std::optional<std::uint64_t> requests_per_second;
  std::optional<std::uint64_t> bytes_per_second;
};

struct LimitStatus {
  catalog::Limits limits;
  // What counts toward `host_bytes`.
  std::uint64_t used_bytes = 0;
};

// Keeps each worker told of its disk's limits, and of what the disk's snapshots take of them.
// Threads: any. Calls throw Error.
class Limiter {
 public:
  explicit Limiter(Host& host) : host_(host) {}

  LimitStatus change(const std::string& disk, const LimitChange& change);
  // None unless it is a disk.
  std::optional<LimitStatus> status(const std::string& name);

  // For whenever layers have come or gone.
  Chore chore{"update the disks' limits", [this](const std::stop_token&) { tell_all(); }};

 private:
  void tell(const catalog::Attachment& attachment);
  void tell_all();

  Host& host_;
  // So that an older figure never overtakes a newer one.
  std::mutex telling_;
};

worker::Limits worker_limits(catalog::Transaction& transaction, const std::string& disk);

}  // namespace lamella::host
