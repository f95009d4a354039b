#include "retention/schedules.h"

#include <spdlog/spdlog.h>

#include <thread>
#include <utility>

#include "attachments/directory_mount.h"
#include "catalog/reader.h"
#include "catalog/records.h"
#include "catalog/refs.h"
#include "model/keep_fields.h"
#include "root/meters.h"
#include "store/volume_names.h"

namespace lamella::retention {
namespace {

using namespace std::chrono_literals;

constexpr auto kShortestInterval = 1s;
// A VMM that is reconnecting, as after a worker's death, looks like none for about a second.
constexpr auto kQuietBeforeExpiry = 3s;

catalog::Schedule schedule_in(const catalog::Reader& reader, const std::string& disk) {
  resolve_disk(reader, disk);
  return reader.schedule_of(disk);
}

std::optional<catalog::Attachment> attachment_of(const Schedules::Deps& deps,
                                                 const std::string& disk) {
  const auto attachments = deps.catalog.read().attachments_of(disk);
  return attachments.empty() ? std::nullopt : std::optional{attachments[0]};
}

worker::Reply require_answer(const Schedules::Deps& deps, const catalog::Attachment& attachment) {
  const auto reply = deps.workers.ask_status(attachment);
  if (!reply) fail(ErrorCode::busy, "its worker does not answer; see 'lamella status'");
  return *reply;
}

// Needs the disk's lock.
bool has_open_changes(const Schedules::Deps& deps, const catalog::Disk& disk) {
  if (disk.next_layer) return true;
  if (!disk.live_layer) return false;
  if (const auto attachment = attachment_of(deps, disk.name)) {
    attachments::sync_directory_mount(deps.workers, *attachment);
    const worker::Reply status = require_answer(deps, *attachment);
    if (status.unchanged == 0 || status.has_cache == 0) return status.unchanged == 0;
    deps.workers.client_for(*attachment).drain();
    return require_answer(deps, *attachment).unchanged == 0;
  }
  return deps.layers.load_open(*disk.live_layer)->tree().run_at(0, block::kMaxBlocks) !=
         block::Extent{0, block::kMaxBlocks};
}

// A fork, a rollback or a resize may have moved it on without a write.
bool stands_on_newest_snapshot(const catalog::Reader& reader, const catalog::Disk& disk) {
  auto named = reader.newest_name_of(disk.name);
  if (const auto checkpoint = named ? store::checkpoint_of_volume(named->name) : std::nullopt) {
    named = reader.find_name(std::string{*checkpoint});
  }
  if (!named) return false;
  const catalog::Snapshot newest = reader.snapshot(named->snapshot);
  return newest.size_bytes == disk.size_bytes &&
         newest.top_layer == (disk.parent ? reader.snapshot(*disk.parent).top_layer : std::nullopt);
}

// The disk comes first. A snapshot that is being served stays.
std::vector<std::string> names_that_expire(const catalog::Reader& reader, const std::string& disk,
                                           const catalog::Expiry& expiry) {
  std::vector<std::string> names{disk};
  for (const auto& one : reader.snapshots_of(disk)) {
    if ((one.automatic || expiry.named) && !one.attached) names.push_back(one.name);
  }
  return names;
}

struct Due {
  std::vector<std::string> names;
  bool force = false;

  bool operator==(const Due&) const = default;
};

std::optional<Due> due_of(const Schedules::Deps& deps, const std::string& disk) {
  const auto reader = deps.catalog.read();
  const auto expiry = reader.schedule_of(disk).expiry;
  if (!expiry || expiry->time > catalog::now_in_milliseconds()) return std::nullopt;
  return Due{names_that_expire(reader, disk, *expiry), expiry->force};
}

// A guest that `run` is still starting has its lease, and has yet to connect.
void require_unused_by_clients(const Schedules::Deps& deps, const catalog::Attachment& attachment) {
  if (attachment.lease || require_answer(deps, attachment).clients > 0) {
    fail(ErrorCode::busy,
         "it has expired, and stays while a client uses it; end that, or run 'lamella expire {} 0 "
         "--force'",
         attachment.name);
  }
}

model::Schedule described(const Schedules::Deps& deps, const catalog::Schedule& schedule) {
  const catalog::Expiry expiry = schedule.expiry.value_or(catalog::Expiry{});
  return {.disk = schedule.disk,
          .every_ms = schedule.every == 0ms ? std::nullopt : std::optional{schedule.every},
          .keep = model::fields_of(schedule.keep),
          .named = schedule.named,
          .remote = schedule.remote,
          .expires = schedule.expiry ? std::optional{model::Time{expiry.time}} : std::nullopt,
          .expire_force = expiry.force,
          .expire_named = expiry.named,
          .error = deps.error_of(schedule.disk)};
}

}  // namespace

model::Schedule Schedules::schedule_of(const model::ScheduleOfRequest& request) {
  const catalog::Schedule schedule = schedule_in(deps_.catalog.read(), request.ref);
  return described(deps_, schedule);
}

std::vector<model::Schedule> Schedules::all_schedules(const model::SchedulesRequest& /*request*/) {
  const auto schedules = deps_.catalog.read().schedules();
  std::vector<model::Schedule> all;
  all.reserve(schedules.size());
  for (const catalog::Schedule& one : schedules) all.push_back(described(deps_, one));
  return all;
}

model::Scheduled Schedules::set_schedule(const model::ScheduleRequest& request) {
  if (!request.keep && (request.named || request.remote)) {
    fail(ErrorCode::invalid, "'named' and 'remote' are part of the keep rules; give those too");
  }
  const auto rules = model::checked_rules(list_of(request.keep.value_or(model::KeepRules{})));
  if (const auto& every = request.every_ms; every && *every != 0ms && *every < kShortestInterval)
    fail(ErrorCode::invalid, "snapshots come at most once a second; give 1s or more");
  if (request.remote) deps_.remote.require_set();
  const auto changed = [&](const catalog::Reader& reader) {
    catalog::Schedule schedule = schedule_in(reader, request.disk);
    schedule.every = request.every_ms.value_or(schedule.every);
    if (request.keep) {
      schedule.keep = rules;
      schedule.named = request.named && !rules.empty();
      schedule.remote = request.remote && !rules.empty();
    }
    return schedule;
  };

  catalog::Schedule wanted = changed(deps_.catalog.read());
  auto doomed =
      deps_.retention.dry_run_forgetting(request.disk, {wanted.keep, wanted.named, wanted.remote});
  if (!request.dry_run) {
    auto transaction = deps_.catalog.begin();
    wanted = changed(transaction);
    transaction.put_schedule(wanted);
    transaction.commit();
  }
  return {described(deps_, wanted), request.dry_run, std::move(doomed)};
}

model::Scheduled Schedules::set_expiry(const model::ExpireRequest& request) {
  if (request.after_ms.has_value() == request.never)
    fail(ErrorCode::invalid, "a disk expires after a time, or never; give one of the two");
  catalog::Schedule schedule;
  std::vector<std::string> doomed;
  {
    // Once this has returned, no expiry by the old time is under way.
    const auto guard = deps_.locks.lock({request.disk});
    auto transaction = deps_.catalog.begin();
    schedule = schedule_in(transaction, request.disk);
    schedule.expiry.reset();
    if (request.after_ms) {
      schedule.expiry = {.time = catalog::now_in_milliseconds() + request.after_ms->count(),
                         .force = request.force,
                         .named = request.named};
      doomed = names_that_expire(transaction, request.disk, *schedule.expiry);
    }
    if (!request.dry_run) {
      transaction.put_schedule(schedule);
      transaction.commit();
    }
  }
  return {described(deps_, schedule), request.dry_run, std::move(doomed)};
}

Schedules::Outcome Schedules::snapshot_if_changed(const std::string& disk) {
  // Before the lock, which a person may need to get rid of a worker that hangs.
  if (const auto attachment = attachment_of(deps_, disk)) require_answer(deps_, *attachment);
  const auto guard = deps_.locks.try_lock({disk});
  if (!guard) return Outcome::later;
  std::optional<catalog::Disk> record;
  bool is_saved = false;
  std::string name;
  {
    const auto reader = deps_.catalog.read();
    if (reader.schedule_of(disk).every == 0ms) return Outcome::not_needed;
    record = resolve_disk(reader, disk);
    is_saved = stands_on_newest_snapshot(reader, *record);
    // A disk that has just come from another host may have a snapshot in the store whose name is
    // this very second's.
    if (record->parent && !reader.newest_name_of(disk) &&
        reader.snapshot(*record->parent).created / 1000 == catalog::now_in_milliseconds() / 1000) {
      return Outcome::later;
    }
    name = unused_name(reader, disk, catalog::kAutomaticPrefix);
  }
  if (is_saved && !has_open_changes(deps_, *record)) {
    ++root::meters().skipped_snapshots;
    return Outcome::not_needed;
  }
  deps_.snapshots.take_snapshot_with(
      name, {.before_commit = [&](catalog::Transaction& transaction,
                                  const auto&) { transaction.mark_automatic(name); },
             .is_unattended = true});
  ++root::meters().automatic_snapshots;
  return Outcome::done;
}

Schedules::Outcome Schedules::expire_if_due(
    const std::string& disk, std::optional<std::chrono::steady_clock::time_point>& unused_since) {
  const auto now = std::chrono::steady_clock::now();
  const auto since = std::exchange(unused_since, std::nullopt).value_or(now);
  const auto due = due_of(deps_, disk);
  if (!due) return Outcome::not_needed;
  const auto is_attached_and_unused = [&] {
    const auto attachment = due->force ? std::nullopt : attachment_of(deps_, disk);
    if (attachment) require_unused_by_clients(deps_, *attachment);
    return attachment.has_value();
  };
  if (is_attached_and_unused()) {
    unused_since = since;
    if (now < since + kQuietBeforeExpiry) return Outcome::later;
  }
  const auto guard = deps_.locks.try_lock(due->names);
  if (!guard || due_of(deps_, disk) != due) return Outcome::later;
  is_attached_and_unused();
  deps_.names.remove_locked_names(due->names, due->force);
  ++root::meters().expired_disks;
  spdlog::info("'{}': it has expired, and is removed with {} snapshots", disk,
               due->names.size() - 1);
  return Outcome::done;
}

}  // namespace lamella::retention
