// Setting what the daemon does for a disk by itself, and doing each part once. Calls throw Error.
#pragma once
#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "host/retention.h"

namespace lamella::host {

struct Scheduled {
  catalog::Schedule schedule;
  // What the part that was set would remove as things are now.
  std::vector<std::string> would_remove;
};

catalog::Schedule schedule_of(Host& host, const std::string& disk);
std::vector<catalog::Schedule> all_schedules(Host& host);

// A part that is not given stays as it is.
Scheduled set_schedule(Host& host, const std::string& disk,
                       std::optional<std::chrono::milliseconds> every,
                       const std::optional<KeepPolicy>& policy, bool dry_run);
// None: the disk stays for good.
Scheduled set_expiry(Host& host, const std::string& disk,
                     const std::optional<catalog::Expiry>& expiry, bool dry_run);

// Takes DISK@auto-TIME, unless the disk holds what its newest snapshot does. False if it took none.
bool snapshot_if_changed(Host& host, const std::string& disk);

// Removes the disk if its time has come. ErrorCode::busy while it is in use.
void expire_if_due(Host& host, const std::string& disk, const Progress& progress);

}  // namespace lamella::host
