#include "host/retention.h"

#include <algorithm>
#include <set>

#include "catalog/names.h"
#include "host/meters.h"
#include "host/naming.h"
#include "host/remote.h"
#include "store/owners.h"

namespace lamella::host {
namespace {

using catalog::DiskSnapshot;

struct Judgement {
  std::vector<Verdict> kept;
  std::vector<DiskSnapshot> doomed;
  bool has_more = false;
};

std::vector<Verdict> verdicts_of_rules(Host& host, const std::string& disk,
                                       const KeepPolicy& policy) {
  const bool by_label = std::ranges::any_of(
      policy.rules, [](const auto& rule) { return rule.name == catalog::kLabelRule; });
  const auto is_judged = [&](const DiskSnapshot& one) { return policy.named || one.automatic; };
  std::vector<Verdict> verdicts;
  std::vector<catalog::Judged> judged;
  {
    auto transaction = host.catalog.begin();
    for (DiskSnapshot& one : catalog::Lifetimes{transaction}.snapshots_of(disk)) {
      if (is_judged(one))
        judged.push_back(
            {one.created, by_label ? transaction.labels_of(one.name) : catalog::Labels{}});
      verdicts.push_back({std::move(one)});
    }
    if (verdicts.empty()) resolve_disk(transaction, disk);
  }
  catalog::apply_rules(policy.rules, judged, catalog::now_in_milliseconds());
  auto next = judged.begin();
  for (auto& [snapshot, reasons] : verdicts) {
    if (!is_judged(snapshot)) {
      reasons = {"not automatic"};
    } else if (policy.rules.empty()) {
      reasons = {"no rules"};
    } else {
      reasons = std::move(next++->reasons);
    }
  }
  return verdicts;
}

// Beside what the rules keep, it spares what a disk's safety hangs on.
Judgement judge(Host& host, const std::string& disk, const KeepPolicy& policy) {
  std::vector<Verdict> verdicts = verdicts_of_rules(host, disk, policy);
  catalog::SnapshotId newest{};
  catalog::SnapshotId newest_published{};
  std::int64_t first_parcel = 0;
  for (const auto& [one, reasons] : verdicts) {
    newest = std::max(newest, one.snapshot);
    if (one.published) newest_published = std::max(newest_published, one.snapshot);
    if (one.parcel != 0 && (first_parcel == 0 || one.parcel < first_parcel))
      first_parcel = one.parcel;
  }
  Judgement judgement;
  for (Verdict& verdict : verdicts) {
    const DiskSnapshot& one = verdict.snapshot;
    const auto spare = [&](bool holds, const char* reason, bool for_now) {
      if (!holds || !verdict.reasons.empty()) return;
      verdict.reasons.emplace_back(reason);
      judgement.has_more = judgement.has_more || for_now;
    };
    spare(one.snapshot == newest, "newest", false);
    spare(one.attached, "attached", true);
    // Or else snapshots that come faster than they are published would never be.
    spare(one.parcel != 0 && one.parcel == first_parcel, "being published", true);
    spare(policy.remote && one.snapshot == newest_published, "newest in the store", true);
    if (verdict.reasons.empty()) {
      judgement.doomed.push_back(one);
    } else {
      judgement.kept.push_back(std::move(verdict));
    }
  }
  return judgement;
}

std::vector<std::string> names_in(const std::vector<DiskSnapshot>& snapshots) {
  std::vector<std::string> names;
  names.reserve(snapshots.size());
  for (const DiskSnapshot& one : snapshots) names.push_back(one.name);
  return names;
}

// Returns the names. The store's are another host's business once that has the disk.
std::vector<std::string> remove_copies(Host& host, const std::string& disk,
                                       const std::vector<DiskSnapshot>& doomed, bool dry_run,
                                       const Progress& progress) {
  std::vector<std::string> removed;
  if (std::ranges::none_of(doomed, &DiskSnapshot::published)) return removed;
  const StoreAccess store = host.remote->access();
  if (!store::find_owner(store.link, disk).owner.admits(store.state->pins.host())) return removed;
  for (const DiskSnapshot& one : doomed) {
    progress(0, 1);
    const auto found = one.published ? store::find_ref(store.link, one.name) : std::nullopt;
    if (!found || !found->ref || found->ref->created != one.created) continue;
    removed.push_back(one.name);
    if (dry_run) continue;
    store.link.remove(store::ref_key(one.name));
    auto transaction = host.catalog.begin();
    transaction.set_published({one.name, one.snapshot, false});
    transaction.commit();
  }
  return removed;
}

}  // namespace

Forgotten forget_snapshots(Host& host, const std::string& disk, const KeepPolicy& policy,
                           bool dry_run, const Progress& progress) {
  catalog::check_name(disk);
  if (policy.remote) host.remote->require_set();
  Judgement judgement = judge(host, disk, policy);
  Forgotten forgotten;
  // The store comes first: without its name here, a copy there would never be judged again.
  if (policy.remote)
    forgotten.removed_remote = remove_copies(host, disk, judgement.doomed, dry_run, progress);

  if (!dry_run && !judgement.doomed.empty()) {
    std::set<std::pair<std::string, bool>> locked;
    const std::set<std::string> gone{forgotten.removed_remote.begin(),
                                     forgotten.removed_remote.end()};
    for (const DiskSnapshot& one : judgement.doomed)
      locked.emplace(one.name, one.published && !gone.contains(one.name));
    const auto guard = host.locks.lock(names_in(judgement.doomed));
    // Any of them may have been attached, labelled or published meanwhile.
    judgement = judge(host, disk, policy);
    const auto changed = std::erase_if(judgement.doomed, [&](const DiskSnapshot& one) {
      return !locked.contains({one.name, one.published}) &&
             (policy.remote || !locked.contains({one.name, false}));
    });
    judgement.has_more = judgement.has_more || changed > 0;
    if (!judgement.doomed.empty()) remove_locked_names(host, names_in(judgement.doomed), false);
    meters().forgotten_snapshots += judgement.doomed.size();
  }
  forgotten.kept = std::move(judgement.kept);
  forgotten.removed = names_in(judgement.doomed);
  forgotten.has_more = judgement.has_more;
  return forgotten;
}

std::vector<std::string> foresee_forgetting(Host& host, const std::string& disk,
                                            const KeepPolicy& policy) {
  return names_in(judge(host, disk, policy).doomed);
}

}  // namespace lamella::host
