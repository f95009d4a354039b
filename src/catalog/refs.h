// What names refer to. Calls throw Error.
#pragma once
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "catalog/reader.h"

namespace lamella::catalog {

// Exactly one of the two is set.
struct Named {
  std::optional<Disk> disk;
  std::optional<Snapshot> snapshot;
};
Named resolve(const Reader& reader, const std::string& ref);
Disk resolve_disk(const Reader& reader, const std::string& name);
// The prefixes of the snapshots that a schedule and a rollback take.
inline constexpr const char* kAutomaticPrefix = "auto-";
inline constexpr const char* kRollbackPrefix = "before-rollback-";
// Returns DISK@ with the prefix and the time, to the second.
std::string name_for_now(const std::string& disk, std::string_view prefix);
// Returns the same, made unique on this host.
std::string unused_name(const Reader& reader, const std::string& disk, std::string_view prefix);

// Returns the layers that a snapshot reads through, and those of its memory if it has any.
std::vector<FrozenLayer> layers_of(const Reader& reader, SnapshotId id);
// Returns the frozen layers that an attachment reads through.
std::vector<FrozenLayer> stack_beneath(const Reader& reader, const Attachment& attachment);

// Returns the record of a new disk that starts as the snapshot.
Disk fork_of(const Snapshot& snapshot, const std::string& name);
// Returns the policy of a disk that starts as `source` and asks for `wanted`. Refuses a source of
// another tenant.
Policy inherited_policy(const Snapshot& source, const std::string& name, const Policy& wanted);

}  // namespace lamella::catalog
