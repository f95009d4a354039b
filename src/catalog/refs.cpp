#include "catalog/refs.h"

#include <algorithm>
#include <chrono>

#include "catalog/catalog.h"
#include "model/names.h"
#include "os/error.h"

namespace lamella::catalog {

Named resolve(const Reader& reader, const std::string& ref) {
  model::Ref::parse(ref);
  Named named{reader.find_disk(ref), reader.find_snapshot(ref)};
  if (!named.disk && !named.snapshot) {
    if (reader.setting(kStoreSetting)) {
      fail(ErrorCode::not_found,
           "nothing is named '{0}'; see 'lamella ls', or if only the store has it, run 'lamella "
           "pull {0}'",
           ref);
    }
    fail(ErrorCode::not_found, "nothing is named '{}'; see 'lamella ls'", ref);
  }
  return named;
}

Disk resolve_disk(const Reader& reader, const std::string& name) {
  const Named named = resolve(reader, name);
  if (!named.disk) {
    fail(ErrorCode::invalid,
         "'{0}' is not a disk, and never changes; make one with 'lamella fork {0} NEW'", name);
  }
  return *named.disk;
}

Disk fork_of(const Snapshot& snapshot, const std::string& name) {
  return {.name = name,
          .parent = snapshot.id,
          .size_bytes = snapshot.size_bytes,
          .created = now_in_milliseconds(),
          .policy = snapshot.policy};
}

Policy inherited_policy(const Snapshot& source, const std::string& name, const Policy& wanted) {
  const std::string& owner = source.policy.tenant;
  if (!owner.empty() && !wanted.tenant.empty() && owner != wanted.tenant) {
    fail(ErrorCode::invalid,
         "'{}' belongs to the tenant '{}', and tenants share nothing; export and import it", name,
         owner);
  }
  return {owner.empty() ? wanted.tenant : owner, source.policy.local || wanted.local};
}

std::string name_for_now(const std::string& disk, std::string_view prefix) {
  return fmt::format("{}@{}{}", disk, prefix,
                     model::name_for_time(std::chrono::system_clock::now()));
}

std::string unused_name(const Reader& reader, const std::string& disk, std::string_view prefix) {
  const std::string stem = name_for_now(disk, prefix);
  std::string name = stem;
  for (int count = 2; reader.is_used(name); ++count) name = fmt::format("{}-{}", stem, count);
  return name;
}

std::vector<FrozenLayer> layers_of(const Reader& reader, SnapshotId id) {
  auto layers = reader.stack_of(id);
  if (const auto checkpoint = reader.checkpoint_of(id)) {
    std::ranges::move(reader.stack_of(checkpoint->memory), std::back_inserter(layers));
  }
  return layers;
}

std::vector<FrozenLayer> stack_beneath(const Reader& reader, const Attachment& attachment) {
  if (attachment.snapshot) return reader.stack_of(attachment.snapshot);
  const auto disk = reader.find_disk(attachment.name);
  return reader.stack_of(disk ? disk->parent : std::nullopt);
}

}  // namespace lamella::catalog
