#include "disks/rollbacks.h"

#include <utility>

#include "attachments/directory_mount.h"
#include "catalog/records.h"
#include "catalog/refs.h"
#include "disks/queries.h"
#include "layers/working_states.h"
#include "model/names.h"

namespace lamella::disks {
namespace {

constexpr const char* kStopTheClient = "stop the guest or close the client first";

std::string disk_of_snapshot(const std::string& ref) {
  std::string disk = model::Ref::parse(ref).base;
  if (disk == ref) {
    fail(ErrorCode::invalid, "'{0}' names no snapshot; write {0}@NAME, as 'lamella ls' shows", ref);
  }
  return disk;
}

}  // namespace

Rollback::Rollback(const catalog::Reader& reader, const std::string& disk, const std::string& ref,
                   bool discard)
    : target_(resolve(reader, ref).snapshot.value()) {
  const auto record = reader.find_disk(disk);
  if (!record) {
    fail(ErrorCode::not_found, "the disk '{0}' is gone; bring it back with 'lamella fork {1} {0}'",
         disk, ref);
  }
  disk_ = *record;
  policy_ = inherited_policy(target_, ref, disk_.policy);
  if (!discard) saved_ = unused_name(reader, disk, catalog::kRollbackPrefix);
}

void Rollback::seal(Snapshots& snapshots) {
  if (!saved_) return;
  snapshots.seal_stopped(disk_);
  sealed_ = disk_.live_layer;
}

void Rollback::record(const layers::LayerFiles& layers, catalog::Transaction& transaction,
                      std::optional<LayerId> live_layer) {
  if (saved_) freeze(layers, transaction, disk_, *saved_);
  catalog::Disk restored = fork_of(target_, disk_.name);
  restored.created = disk_.created;
  restored.policy = policy_;
  restored.live_layer = live_layer;
  transaction.put_disk(restored);
}

void Rollback::finish(const layers::LayerFiles& layers) const {
  if (sealed_) layers.drop_working_state(*sealed_);
}

std::uint64_t Rollbacks::dry_run_rollback(const std::string& ref) {
  std::vector<catalog::Attachment> attachments;
  std::uint64_t unsaved = 0;
  {
    const auto reader = deps_.catalog.read();
    const catalog::Disk disk = Rollback{reader, disk_of_snapshot(ref), ref, true}.disk();
    attachments = reader.attachments_of(disk.name);
    unsaved = summarize_disk(deps_.layers, reader, disk).changed_bytes;
    for (auto id = disk.parent; id && reader.names_of(*id).empty();) {
      const catalog::Snapshot nameless = reader.snapshot(*id);
      unsaved += nameless.changed_bytes;
      id = nameless.parent;
    }
  }
  for (const catalog::Attachment& one : attachments)
    deps_.workers.require_no_client(one, kStopTheClient);
  return unsaved;
}

model::RolledBack Rollbacks::roll_back(const model::RollbackRequest& request) {
  const std::string& ref = request.name;
  const bool discard = request.discard;
  if (request.dry_run) {
    const std::uint64_t unsaved = dry_run_rollback(ref);
    return {.name = ref, .dry_run = true, .discarded_bytes = discard ? unsaved : 0};
  }
  const std::string disk = disk_of_snapshot(ref);
  const auto guard = deps_.locks.lock({disk, ref});
  const root::Ballast::Loan loan{deps_.ballast};
  Rollback rollback{deps_.catalog.read(), disk, ref, discard};

  // With its worker stopped the disk is as good as detached, and new clients wait at its socket.
  const auto attachments = deps_.catalog.read().attachments_of(disk);
  std::optional<attachments::Workers::Hold> hold;
  std::optional<layers::LayerFiles::NewLayer> fresh;
  for (const catalog::Attachment& attachment : attachments) {
    deps_.merger.make_shallow(rollback.target().id);
    if (!discard) attachments::sync_directory_mount(deps_.workers, attachment);
    hold = deps_.workers.hold(attachment);
    const auto status = discard ? std::nullopt : deps_.workers.ask_status(attachment);
    if (status && status->sync_failure != 0) {
      fail(ErrorCode::failed,
           "a sync of '{}' has failed, so its state cannot be saved whole; detach it first, or "
           "pass --discard",
           disk);
    }
    const auto last = deps_.workers.stop(attachment, {.next_step = kStopTheClient});
    if (last && last->sync_failure != 0) {
      deps_.layers.states().note_loss(rollback.disk().live_layer.value(), layers::Loss::write_back);
    }
    fresh.emplace(deps_.layers, layers::LayerFiles::NewLayer::Use::live);
  }
  rollback.seal(deps_.snapshots);

  auto transaction = deps_.catalog.begin();
  rollback.record(deps_.layers, transaction, fresh ? std::optional{fresh->id()} : std::nullopt);
  transaction.drop_unused_merged_layers();
  if (fresh) fresh->keep();
  transaction.commit();

  rollback.finish(deps_.layers);
  for (const catalog::Attachment& attachment : attachments)
    deps_.workers.ensure_running(attachment);
  deps_.flattener.consider(disk);
  return {.name = ref,
          .saved = rollback.saved(),
          .memory_left_out = is_checkpoint(deps_.catalog.read(), ref)};
}

}  // namespace lamella::disks
