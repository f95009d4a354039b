#include "remote/mover.h"

#include <spdlog/spdlog.h>

#include <thread>

#include "catalog/catalog.h"
#include "catalog/records.h"
#include "catalog/refs.h"
#include "model/names.h"
#include "store/owners.h"

namespace lamella::remote {
namespace {

void push_and_wait(const Mover::Deps& deps, const model::HandOverRequest& request,
                   const Progress& progress) {
  deps.publisher.publish(
      {.ref = request.disk, .replace = request.replace, .timeout_ms = request.timeout_ms},
      progress);
}

// `from` is the store's name for what was pulled.
model::Pulled received_from(const std::string& from, const Pulled& pulled) {
  const std::chrono::milliseconds age{
      std::max<std::int64_t>(0, catalog::now_in_milliseconds() - pulled.ref.created)};
  return {pulled.ref.name, state_of(pulled.ref), pulled.changed, pulled.absent_bytes, from, age};
}

catalog::Disk detached_disk(const Mover::Deps& deps, const std::string& disk) {
  const auto reader = deps.catalog.read();
  attachments::require_detached(reader, disk);
  return resolve_disk(reader, disk);
}

// A schedule may have put an empty snapshot on top of it. Needs the disk's lock.
bool still_holds(const Mover::Deps& deps, const std::string& disk,
                 const catalog::Snapshot& published) {
  const catalog::Disk now = detached_disk(deps, disk);
  if (!now.parent || now.live_layer || now.size_bytes != published.size_bytes) return false;
  return now.parent == published.id ||
         deps.catalog.read().snapshot(*now.parent).top_layer == published.top_layer;
}

// The next host does not know our names. Within this second it would choose one of them again, and
// could not publish that snapshot. Needs the disk's lock.
void wait_until_names_differ(const Mover::Deps& deps, const std::string& disk) {
  const auto next_second =
      std::chrono::ceil<std::chrono::seconds>(std::chrono::system_clock::now());
  for (const char* prefix : {"", catalog::kAutomaticPrefix, catalog::kRollbackPrefix}) {
    const bool is_used = deps.catalog.read().is_used(catalog::name_for_now(disk, prefix));
    if (is_used) std::this_thread::sleep_for(next_second - std::chrono::system_clock::now());
  }
}

[[noreturn]] void refuse_unpublished(const std::string& disk) {
  fail(ErrorCode::not_found,
       "the store has no snapshot of a disk '{}' to start from; see 'lamella ls --remote'", disk);
}

store::Ref starting_point(const store::Link& link, const std::string& disk, bool handed_over) {
  if (const auto own = handed_over ? store::find_ref(link, disk) : std::nullopt) {
    if (own->ref && own->ref->disk) return *own->ref;
  }
  const auto newest = store::newest_ref_of(link, disk);
  if (!newest) refuse_unpublished(disk);
  return *newest;
}

// So that no host loses a name to one that cannot use it.
void require_room_for(const Mover::Deps& deps, const StoreAccess& store, const std::string& disk,
                      bool handed_over) {
  deps.reserve.require();
  if (!deps.catalog.read().is_used(disk)) {
    if (!store::has_refs_of(store.link, disk)) refuse_unpublished(disk);
  } else if (!deps.puller.stands_on(store, disk, starting_point(store.link, disk, handed_over))) {
    fail(ErrorCode::exists,
         "'{0}' stands here for something else; keep that with 'lamella fork {0} NEW', and run "
         "'lamella rm {0}'",
         disk);
  }
}

// They are of a history that the other host has not continued.
void drop_uploads_of(const Mover::Deps& deps, const std::string& disk) {
  auto transaction = deps.catalog.begin();
  for (const auto& upload : transaction.outbox(0, transaction.upload_count())) {
    if (model::Ref::parse(upload.name).base == disk) transaction.remove_upload(upload.id);
  }
  transaction.commit();
}

std::uint64_t next_serial(const Mover::Deps& deps) {
  return static_cast<std::uint64_t>(deps.catalog.read().last_snapshot_id()) + 1;
}

model::Pulled acquire(const Mover::Deps& deps, const StoreAccess& store, const std::string& disk,
                      store::FoundOwner found, PullOptions options, const Progress& progress) {
  deps.identity.require_no_copy();
  store.state->pins.check(store.link);
  const store::Owner& old = found.owner;
  require_room_for(deps, store, disk, old.released);
  // A damaged record has lost count.
  if (old.epoch == 0 && found.unchanged.kind == store::Condition::Kind::unchanged)
    found.owner.epoch = starting_point(store.link, disk, old.released).epoch;
  const std::string& self = store.state->pins.host();
  if (!old.admits(self) && old.host != self) drop_uploads_of(deps, disk);

  progress(0, 1);
  store::take_name(store.link, store.state->pins, disk, found,
                   old.host == self ? old.first_serial : next_serial(deps));
  const store::Ref start = starting_point(store.link, disk, old.released);
  options.as_disk = disk;
  model::Pulled received =
      received_from(start.name, deps.puller.pull(start.name, options, progress));
  received.previous_host = old.host.empty() ? start.host : old.host;
  const store::Owner now = deps.owners.look_up_owner(store, disk);
  if (!now.admits(self)) throw store::NameLost{disk, now};
  spdlog::info("'{}': taken over from the host '{}', as of '{}'", disk, *received.previous_host,
               start.name);
  return received;
}

}  // namespace

model::HandedOver Mover::hand_over(const model::HandOverRequest& request,
                                   const Progress& progress) {
  const std::string& disk = request.disk;
  std::vector<catalog::Attachment> attachments;
  {
    const auto reader = deps_.catalog.read();
    resolve_disk(reader, disk);
    attachments = reader.attachments_of(disk);
  }
  deps_.identity.require_no_copy();
  const StoreAccess store = deps_.remote.access_without_clone();
  const std::string& self = store.state->pins.host();
  if (const store::Owner owner = deps_.owners.look_up_owner(store, disk); !owner.admits(self))
    throw store::NameLost{disk, owner};

  model::HandedOver handed{.name = disk, .detached = !attachments.empty()};
  if (handed.detached) {
    if (!request.force)
      deps_.workers.require_no_client(attachments[0], "stop the guest first, or pass --force");
    push_and_wait(deps_, request, progress);
    deps_.attachments.detach({.name = disk, .force = request.force});
  }

  auto guard = deps_.locks.lock({disk});
  const auto before = detached_disk(deps_, disk).parent;
  const catalog::Snapshot last = deps_.snapshots.current_snapshot(disk);
  if (last.id != before) handed.last_change_bytes = last.changed_bytes;
  guard.reset();
  push_and_wait(deps_, request, progress);

  guard = deps_.locks.lock({disk});
  if (!still_holds(deps_, disk, last))
    fail(ErrorCode::busy, "'{}' was used while it was being handed over; try again", disk);
  wait_until_names_differ(deps_, disk);
  store::release_name(store.link, disk, self);
  deps_.owners.note_owner(store, disk, {.host = self, .released = true});
  return handed;
}

model::Pulled Mover::receive(const model::PullRequest& request, const Progress& progress) {
  const std::string& name = request.name;
  const PullOptions options{request.full, request.replace};
  if (const auto ref = model::Ref::parse(name); !ref.snapshot.empty()) {
    if (request.take_over) {
      fail(ErrorCode::invalid, "'{}' is a snapshot, and only a disk is taken over; write {}", name,
           ref.base);
    }
    const Pulled pulled = deps_.puller.pull(name, options, progress);
    if (request.automatic) {
      auto transaction = deps_.catalog.begin();
      transaction.mark_automatic(name);
      transaction.commit();
    }
    return received_from(name, pulled);
  }
  if (request.automatic)
    fail(ErrorCode::invalid,
         "'{}' is no snapshot, so it cannot be an automatic one; write DISK@NAME", name);
  const StoreAccess store = deps_.remote.access();
  const store::FoundOwner found = store::find_owner(store.link, name, true);
  if (request.take_over || found.owner.released)
    return acquire(deps_, store, name, found, options, progress);
  model::Pulled received = received_from(name, deps_.puller.pull(name, options, progress));
  deps_.owners.note_owner(store, name, found.owner);
  return received;
}

}  // namespace lamella::remote
