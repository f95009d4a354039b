#include "host/queries.h"

#include <algorithm>
#include <set>

#include "host/naming.h"

namespace lamella::host {
namespace {

Kind kind_of(const std::string& name) {
  return name.empty() || name.find('@') != std::string::npos ? Kind::snapshot : Kind::image;
}

Summary summarize(catalog::Transaction& transaction, const std::string& name,
                  const catalog::Snapshot& snapshot) {
  Summary summary{name, kind_of(name), snapshot.size_bytes, snapshot.changed_bytes,
                  snapshot.created};
  summary.is_checkpoint = transaction.checkpoint_of(snapshot.id).has_value();
  summary.policy = snapshot.policy;
  const auto named =
      transaction.setting(catalog::kStoreSetting) ? transaction.find_name(name) : std::nullopt;
  if (named) summary.published = named->published;
  return summary;
}

Summary summarize(const Host& host, const catalog::Disk& disk) {
  Summary summary{disk.name, Kind::disk, disk.size_bytes, 0, disk.created};
  summary.policy = disk.policy;
  for (const auto& layer : {disk.live_layer, disk.next_layer}) {
    if (layer) summary.changed_bytes += host.layers.allocated_bytes(*layer);
  }
  return summary;
}

Summary summarize(const Host& host, catalog::Transaction& transaction, const std::string& ref,
                  const Named& named) {
  Summary summary =
      named.disk ? summarize(host, *named.disk) : summarize(transaction, ref, *named.snapshot);
  summary.attached = !transaction.attachments_of(ref).empty();
  return summary;
}

std::optional<catalog::SnapshotId> parent_of(const Named& named) {
  return named.disk ? named.disk->parent : named.snapshot->parent;
}

}  // namespace

std::vector<Summary> list(Host& host) {
  auto transaction = host.catalog.begin();
  std::vector<Summary> all;
  for (const auto& disk : transaction.disks()) all.push_back(summarize(host, disk));
  for (const auto& named : transaction.snapshot_names()) {
    all.push_back(summarize(transaction, named.name, transaction.snapshot(named.snapshot)));
  }
  std::set<std::string> attached;
  for (const auto& attachment : transaction.attachments()) attached.insert(attachment.name);
  for (Summary& summary : all) summary.attached = attached.contains(summary.name);

  std::ranges::stable_sort(all, {}, [](const Summary& summary) {
    return std::pair{std::string_view{summary.name}.substr(0, summary.name.find('@')),
                     summary.kind == Kind::snapshot};
  });
  return all;
}

Details inspect(Host& host, const std::string& ref) {
  Details details;
  std::vector<Attachment> attachments;
  {
    auto transaction = host.catalog.begin();
    const Named named = resolve(transaction, ref);
    details.summary = summarize(host, transaction, ref, named);
    details.depth =
        transaction.stack_of(named.disk ? named.disk->parent : named.snapshot->id).size();
    for (auto id = parent_of(named); id && !details.parent; id = transaction.snapshot(*id).parent) {
      if (const auto names = transaction.names_of(*id); !names.empty()) details.parent = names[0];
    }
    attachments = transaction.attachments_of(ref);
    details.config = transaction.config_of(named.disk ? named.disk->parent : named.snapshot->id);
  }
  for (const auto& one : attachments) details.attachments.push_back(status_of(host, one));
  return details;
}

std::vector<Ancestor> history(Host& host, const std::string& ref) {
  auto transaction = host.catalog.begin();
  const Named named = resolve(transaction, ref);
  std::vector<Ancestor> line{
      {summarize(host, transaction, ref, named),
       named.disk ? std::vector{ref} : transaction.names_of(named.snapshot->id)}};
  for (auto id = parent_of(named); id;) {
    const catalog::Snapshot snapshot = transaction.snapshot(*id);
    auto names = transaction.names_of(*id);
    Summary summary = summarize(transaction, names.empty() ? "" : names[0], snapshot);
    summary.attached = !transaction.attachments_of(summary.name).empty();
    line.push_back({std::move(summary), std::move(names)});
    id = snapshot.parent;
  }
  return line;
}

Status status(Host& host) {
  Status status{.free_bytes = std::filesystem::space(host.root.path()).available};
  {
    auto transaction = host.catalog.begin();
    status.unpublished_bytes = transaction.unpublished_bytes();
    status.disks = transaction.disks().size();
    for (const auto& named : transaction.snapshot_names()) {
      ++(kind_of(named.name) == Kind::image ? status.images : status.snapshots);
    }
  }
  for (const auto& state : host.workers.states()) {
    status.attachments.push_back(status_of(host, state.attachment));
  }
  return status;
}

AttachmentStatus status_of(Host& host, const Attachment& attachment) {
  AttachmentStatus status{attachment};
  if (const auto reply = host.workers.ask_status(attachment)) {
    status.worker_pid = static_cast<pid_t>(reply->pid);
    status.clients = reply->clients;
    if (reply->sync_failure != 0) {
      status.error =
          fmt::format("a sync failed ({}), so writes are refused; detach it and attach it again",
                      std::generic_category().message(reply->sync_failure));
    }
  } else if (const auto state = host.workers.state_of(attachment)) {
    const bool alive = state->process && !state->process->ends_within({});
    if (alive) status.worker_pid = state->process->pid();
    status.error = !state->error.empty() ? state->error
                   : alive               ? "its worker does not answer"
                                         : "its worker is being replaced";
  }
  return status;
}

}  // namespace lamella::host
