#include "catalog/catalog.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>

#include "os/error.h"

namespace lamella::catalog {
namespace {

// Every reference has an index, so finding out that a row has none left takes no scan.
constexpr const char* kSchema = R"(
CREATE TABLE layers (
  id INTEGER PRIMARY KEY,
  below INTEGER REFERENCES layers,
  data_bytes INTEGER,
  stands_for INTEGER UNIQUE REFERENCES layers
) STRICT;
CREATE INDEX layers_by_below ON layers (below);

CREATE TABLE snapshots (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  parent INTEGER REFERENCES snapshots,
  top_layer INTEGER REFERENCES layers,
  size_bytes INTEGER NOT NULL,
  changed_bytes INTEGER NOT NULL,
  created INTEGER NOT NULL
) STRICT;
CREATE INDEX snapshots_by_parent ON snapshots (parent);
CREATE INDEX snapshots_by_top_layer ON snapshots (top_layer);

CREATE TABLE configs (
  snapshot INTEGER PRIMARY KEY REFERENCES snapshots ON DELETE CASCADE,
  json TEXT NOT NULL
) STRICT;

CREATE TABLE names (
  name TEXT PRIMARY KEY,
  snapshot INTEGER NOT NULL REFERENCES snapshots
) STRICT;
CREATE INDEX names_by_snapshot ON names (snapshot);

CREATE TABLE disks (
  name TEXT PRIMARY KEY,
  parent INTEGER REFERENCES snapshots,
  size_bytes INTEGER NOT NULL,
  live_layer INTEGER UNIQUE REFERENCES layers,
  next_layer INTEGER UNIQUE REFERENCES layers,
  created INTEGER NOT NULL
) STRICT;
CREATE INDEX disks_by_parent ON disks (parent);

CREATE TABLE attachments (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  name TEXT NOT NULL,
  snapshot INTEGER REFERENCES snapshots,
  transport TEXT NOT NULL,
  path TEXT NOT NULL UNIQUE,
  unsafe_cache INTEGER NOT NULL,
  throwaway INTEGER NOT NULL,
  lease_pid INTEGER,
  lease_start_time INTEGER,
  boot_id TEXT NOT NULL,
  made_path INTEGER NOT NULL,
  mount_ref TEXT NOT NULL,
  mount_directory TEXT NOT NULL,
  made_directory INTEGER NOT NULL
) STRICT;
CREATE INDEX attachments_by_name ON attachments (name);
CREATE INDEX attachments_by_snapshot ON attachments (snapshot);
)";

// Entry n takes a catalog from version n to the next.
constexpr std::array<const char*, Catalog::kVersion> kUpgrades{kSchema, R"(
ALTER TABLE attachments ADD COLUMN uid INTEGER;
ALTER TABLE attachments ADD COLUMN gid INTEGER;
ALTER TABLE attachments ADD COLUMN mode INTEGER;
)"};

Disk read_disk(const Rows& row) {
  return {row.text(0),           row.maybe<SnapshotId>(1), row.get<std::uint64_t>(2),
          row.maybe<LayerId>(3), row.maybe<LayerId>(4),    row.get<std::int64_t>(5)};
}

Snapshot read_snapshot(const Rows& row) {
  return {row.get<SnapshotId>(0),    row.maybe<SnapshotId>(1),  row.maybe<LayerId>(2),
          row.get<std::uint64_t>(3), row.get<std::uint64_t>(4), row.get<std::int64_t>(5)};
}

Attachment read_attachment(const Rows& row) {
  std::optional<Lease> lease;
  if (const auto pid = row.maybe<std::int64_t>(7)) lease = Lease{*pid, row.get<std::uint64_t>(8)};
  std::optional<Mount> mount;
  if (!row.text(11).empty()) mount = Mount{row.text(11), row.text(12), row.get<bool>(13)};
  return {row.get<AttachmentId>(0),
          row.text(1),
          row.maybe<SnapshotId>(2),
          row.text(3),
          row.text(4),
          row.get<bool>(5),
          row.get<bool>(6),
          lease,
          row.text(9),
          row.get<bool>(10),
          mount,
          {row.maybe<uid_t>(14), row.maybe<gid_t>(15), row.maybe<mode_t>(16)}};
}

template <typename Read>
auto all(Rows rows, Read read) {
  std::vector<decltype(read(rows))> found;
  while (rows.next()) found.push_back(read(rows));
  return found;
}

template <typename Read>
auto first(Rows rows, Read read) {
  return rows.next() ? std::optional{read(rows)} : std::nullopt;
}

}  // namespace

std::int64_t now_in_milliseconds() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds{1};
}

Catalog::Catalog(const os::Path& path, OnFreed on_freed)
    : database_(path), on_freed_(std::move(on_freed)) {
  const int version = first(database_.query("PRAGMA user_version"), [](const Rows& row) {
                        return row.get<int>(0);
                      }).value_or(0);
  if (version > kVersion) {
    fail(ErrorCode::unsupported, "the catalog has format {}, and this Lamella reads {}; upgrade it",
         version, kVersion);
  }
  database_.run_script(
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
      "PRAGMA wal_autocheckpoint = 128; PRAGMA journal_size_limit = 1048576");
  if (version < kVersion) {
    std::string script;
    for (int from = version; from < kVersion; ++from) script += kUpgrades.at(from);
    database_.run_script(
        fmt::format("BEGIN; {} PRAGMA user_version = {}; COMMIT", script, kVersion));
  }
}

Transaction Catalog::begin() { return Transaction{*this}; }

Transaction::Transaction(Catalog& catalog)
    : catalog_(catalog), lock_(catalog.mutex_), database_(catalog.database_) {
  database_.run("BEGIN");
}

Transaction::~Transaction() {
  if (lock_) database_.roll_back();
}

void Transaction::commit() {
  collect();
  database_.run("COMMIT");
  lock_.unlock();
  if (!freed_.empty()) catalog_.on_freed_(freed_);
}

bool Transaction::is_used(const std::string& name) {
  return database_
      .query("SELECT 1 FROM names WHERE name = ?1 UNION ALL SELECT 1 FROM disks WHERE name = ?1",
             name)
      .next();
}

void Transaction::require_unused(const std::string& name) {
  if (is_used(name)) {
    fail(ErrorCode::exists, "the name '{0}' is taken; choose another, or run 'lamella rm {0}'",
         name);
  }
}

std::optional<Disk> Transaction::find_disk(const std::string& name) {
  return first(database_.query("SELECT * FROM disks WHERE name = ?", name), read_disk);
}

std::vector<Disk> Transaction::disks() {
  return all(database_.query("SELECT * FROM disks ORDER BY name"), read_disk);
}

void Transaction::put_disk(const Disk& disk) {
  for (const auto& layer : {disk.live_layer, disk.next_layer}) {
    if (layer) database_.run("INSERT OR IGNORE INTO layers (id) VALUES (?)", *layer);
  }
  remove_disk(disk.name);
  database_.run("INSERT INTO disks VALUES (?, ?, ?, ?, ?, ?)", disk.name, disk.parent,
                disk.size_bytes, disk.live_layer, disk.next_layer, disk.created);
}

void Transaction::remove_disk(const std::string& name) {
  for (const Disk& disk :
       all(database_.query("DELETE FROM disks WHERE name = ? RETURNING *", name), read_disk)) {
    release(disk.parent);
    release(disk.live_layer);
    release(disk.next_layer);
  }
}

Snapshot Transaction::snapshot(SnapshotId id) {
  const auto found =
      first(database_.query("SELECT * FROM snapshots WHERE id = ?", id), read_snapshot);
  if (!found) fail(ErrorCode::not_found, "that snapshot has just been removed; see 'lamella ls'");
  return *found;
}

std::optional<Snapshot> Transaction::find_snapshot(const std::string& name) {
  return first(
      database_.query(
          "SELECT snapshots.* FROM names JOIN snapshots ON id = snapshot WHERE name = ?", name),
      read_snapshot);
}

Snapshot Transaction::add_snapshot(std::optional<SnapshotId> parent, std::uint64_t size_bytes,
                                   std::optional<FrozenLayer> layer) {
  std::optional<LayerId> top;
  if (parent) top = snapshot(*parent).top_layer;
  if (layer) {
    database_.run(
        "INSERT INTO layers VALUES (?1, ?2, ?3, NULL) "
        "ON CONFLICT DO UPDATE SET below = ?2, data_bytes = ?3",
        layer->id, top, layer->data_bytes);
    top = layer->id;
  }
  return all(database_.query("INSERT INTO snapshots VALUES (NULL, ?, ?, ?, ?, ?) RETURNING *",
                             parent, top, size_bytes, layer ? layer->data_bytes : 0,
                             now_in_milliseconds()),
             read_snapshot)
      .at(0);
}

void Transaction::put_config(SnapshotId id, std::string_view json) {
  database_.run("INSERT INTO configs VALUES (?, ?)", id, json);
}

std::optional<std::string> Transaction::config_of(std::optional<SnapshotId> id) {
  return first(database_.query(R"(
                 WITH RECURSIVE line (id) AS (
                   SELECT ? UNION ALL SELECT parent FROM snapshots JOIN line USING (id))
                 SELECT json FROM line CROSS JOIN configs ON snapshot = id)",
                               id),
               [](const Rows& row) { return row.text(0); });
}

std::vector<SnapshotName> Transaction::snapshot_names() {
  return all(database_.query("SELECT * FROM names ORDER BY snapshot, name"),
             [](const Rows& row) { return SnapshotName{row.text(0), row.get<SnapshotId>(1)}; });
}

std::vector<std::string> Transaction::names_of(SnapshotId id) {
  return all(database_.query("SELECT name FROM names WHERE snapshot = ? ORDER BY rowid", id),
             [](const Rows& row) { return row.text(0); });
}

void Transaction::put_name(const SnapshotName& name) {
  remove_name(name.name);
  database_.run("INSERT INTO names VALUES (?, ?)", name.name, name.snapshot);
}

void Transaction::remove_name(const std::string& name) {
  for (Rows rows = database_.query("DELETE FROM names WHERE name = ? RETURNING snapshot", name);
       rows.next();) {
    release(rows.maybe<SnapshotId>(0));
  }
}

std::vector<FrozenLayer> Transaction::stack_of(std::optional<SnapshotId> id) {
  return stack_under(id ? snapshot(*id).top_layer : std::nullopt, true);
}

std::array<std::vector<FrozenLayer>, 2> Transaction::stacks_to_compare(SnapshotId left,
                                                                       SnapshotId right) {
  std::array stacks{stack_under(snapshot(left).top_layer, false),
                    stack_under(snapshot(right).top_layer, false)};
  const auto own =
      std::ranges::mismatch(stacks[0], stacks[1], {}, &FrozenLayer::id, &FrozenLayer::id).in1;
  const auto shared = own - stacks[0].begin();
  if (shared == 0) return stacks;
  const auto base = stack_under(std::prev(own)->id, true);
  for (auto& stack : stacks) {
    stack.insert(stack.erase(stack.begin(), stack.begin() + shared), base.begin(), base.end());
  }
  return stacks;
}

std::vector<FrozenLayer> Transaction::stack_under(std::optional<LayerId> top, bool with_merged) {
  std::vector<FrozenLayer> stack;
  for (auto layer = top; layer;) {
    Rows row = database_.query(
        "SELECT id, data_bytes, below FROM layers WHERE stands_for = ?1 AND ?2 UNION ALL "
        "SELECT id, data_bytes, below FROM layers WHERE id = ?1",
        *layer, with_merged);
    ensure(row.next());
    stack.push_back(
        {row.get<LayerId>(0), row.get<std::uint64_t>(1), row.get<LayerId>(0) != *layer});
    layer = row.maybe<LayerId>(2);
  }
  std::ranges::reverse(stack);
  return stack;
}

bool Transaction::add_merged_layer(const FrozenLayer& merged, LayerId lowest, LayerId highest) {
  const auto place =
      first(database_.query("SELECT low.below, coalesce(high.stands_for, high.id) "
                            "FROM layers low, layers high "
                            "WHERE low.id = ? AND high.id = ?",
                            lowest, highest),
            [](const Rows& row) { return std::pair{row.maybe<LayerId>(0), row.get<LayerId>(1)}; });
  if (!place) return false;
  const auto& [below, stands_for] = *place;
  drop_merged_layer_for(stands_for);
  database_.run("INSERT INTO layers VALUES (?, ?, ?, ?)", merged.id, below, merged.data_bytes,
                stands_for);
  return true;
}

void Transaction::drop_unused_merged_layers() {
  std::map<LayerId, LayerId> unused;
  for (Rows rows =
           database_.query("SELECT id, stands_for FROM layers WHERE stands_for IS NOT NULL");
       rows.next();) {
    unused.emplace(rows.get<LayerId>(0), rows.get<LayerId>(1));
  }
  for (Rows readers =
           database_.query("SELECT parent FROM disks UNION SELECT snapshot FROM attachments");
       !unused.empty() && readers.next();) {
    for (const FrozenLayer& layer : stack_of(readers.maybe<SnapshotId>(0))) unused.erase(layer.id);
  }
  for (const auto& [id, stands_for] : unused) drop_merged_layer_for(stands_for);
}

void Transaction::drop_merged_layer_for(LayerId original) {
  for (Rows rows =
           database_.query("DELETE FROM layers WHERE stands_for = ? RETURNING id", original);
       rows.next();) {
    freed_.push_back(rows.get<LayerId>(0));
  }
}

std::vector<LayerId> Transaction::layers() {
  return all(database_.query("SELECT id FROM layers ORDER BY id"),
             [](const Rows& row) { return row.get<LayerId>(0); });
}

std::vector<Attachment> Transaction::attachments() {
  return all(database_.query("SELECT * FROM attachments ORDER BY id"), read_attachment);
}

std::vector<Attachment> Transaction::attachments_of(const std::string& name) {
  return all(database_.query("SELECT * FROM attachments WHERE name = ? ORDER BY id", name),
             read_attachment);
}

std::optional<Attachment> Transaction::attachment_at(const std::string& path) {
  return first(database_.query("SELECT * FROM attachments WHERE path = ?1 "
                               "OR (mount_ref != '' AND mount_directory = ?1)",
                               path),
               read_attachment);
}

AttachmentId Transaction::add_attachment(const Attachment& attachment) {
  const auto& lease = attachment.lease;
  const Mount mount = attachment.mount.value_or(Mount{});
  return all(database_.query(
                 "INSERT INTO attachments VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, "
                 "?, ?, ?) RETURNING *",
                 attachment.name, attachment.snapshot, attachment.transport, attachment.path,
                 attachment.unsafe_cache, attachment.throwaway,
                 lease ? std::optional{lease->pid} : std::nullopt,
                 lease ? std::optional{lease->start_time} : std::nullopt, attachment.boot_id,
                 attachment.made_path, mount.ref, mount.directory, mount.made_directory,
                 attachment.ownership.user, attachment.ownership.group, attachment.ownership.mode),
             read_attachment)
      .at(0)
      .id;
}

void Transaction::remove_attachment(const Attachment& attachment) {
  database_.run("DELETE FROM attachments WHERE id = ?", attachment.id);
  release(attachment.snapshot);
  if (attachment.throwaway) remove_disk(attachment.name);
}

void Transaction::release(std::optional<SnapshotId> id) {
  if (id) released_snapshots_.push_back(*id);
}

void Transaction::release(std::optional<LayerId> id) {
  if (id) released_layers_.push_back(*id);
}

// Each deletion releases what the row referred to, so this follows a lineage down as far as it
// dies.
void Transaction::collect() {
  while (!released_snapshots_.empty()) {
    const SnapshotId id = released_snapshots_.back();
    released_snapshots_.pop_back();
    for (Rows rows = database_.query(R"(
           DELETE FROM snapshots WHERE id = ?1
             AND NOT EXISTS (SELECT 1 FROM names WHERE snapshot = ?1)
             AND NOT EXISTS (SELECT 1 FROM disks WHERE parent = ?1)
             AND NOT EXISTS (SELECT 1 FROM attachments WHERE snapshot = ?1)
             AND NOT EXISTS (SELECT 1 FROM snapshots WHERE parent = ?1)
           RETURNING parent, top_layer)",
                                     id);
         rows.next();) {
      release(rows.maybe<SnapshotId>(0));
      release(rows.maybe<LayerId>(1));
    }
  }
  while (!released_layers_.empty()) {
    const LayerId id = released_layers_.back();
    released_layers_.pop_back();
    const bool referred_to = database_
                                 .query(R"(
           SELECT 1 FROM snapshots WHERE top_layer = ?1
           UNION ALL SELECT 1 FROM disks WHERE live_layer = ?1 OR next_layer = ?1
           UNION ALL SELECT 1 FROM layers WHERE below = ?1)",
                                        id)
                                 .next();
    if (referred_to) continue;
    drop_merged_layer_for(id);
    for (Rows rows = database_.query("DELETE FROM layers WHERE id = ? RETURNING below", id);
         rows.next();) {
      freed_.push_back(id);
      release(rows.maybe<LayerId>(0));
    }
  }
}

}  // namespace lamella::catalog
