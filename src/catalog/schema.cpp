#include "catalog/schema.h"

#include <array>

#include "os/error.h"

namespace lamella::catalog {
namespace {

// Each leads to the next version, and never changes once it is released. Every reference has an
// index, so finding out that a row has none left takes no scan.
constexpr std::array kMigrations{R"(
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
)",
                                 R"(
ALTER TABLE attachments ADD uid INTEGER;
ALTER TABLE attachments ADD gid INTEGER;
ALTER TABLE attachments ADD mode INTEGER;

CREATE TABLE settings (
  key TEXT PRIMARY KEY,
  value TEXT NOT NULL
) STRICT;

CREATE TABLE stored_layers (
  id TEXT PRIMARY KEY,
  below TEXT REFERENCES stored_layers,
  tenant TEXT NOT NULL,
  root_hash TEXT NOT NULL,
  content TEXT NOT NULL,
  data_bytes INTEGER NOT NULL
) STRICT;
CREATE INDEX stored_layers_by_below ON stored_layers (below);
CREATE INDEX stored_layers_by_content ON stored_layers (content);

ALTER TABLE layers ADD tenant TEXT NOT NULL DEFAULT '';
ALTER TABLE layers ADD stored TEXT REFERENCES stored_layers;
ALTER TABLE layers ADD lazy INTEGER NOT NULL DEFAULT 0;
ALTER TABLE layers ADD used INTEGER NOT NULL DEFAULT 0;
ALTER TABLE layers ADD kept_until INTEGER NOT NULL DEFAULT 0;
CREATE INDEX layers_by_stored ON layers (stored);
CREATE INDEX lazy_layers ON layers (id) WHERE lazy;

ALTER TABLE snapshots ADD tenant TEXT NOT NULL DEFAULT '';
ALTER TABLE snapshots ADD local INTEGER NOT NULL DEFAULT 0;
ALTER TABLE disks ADD tenant TEXT NOT NULL DEFAULT '';
ALTER TABLE disks ADD local INTEGER NOT NULL DEFAULT 0;
ALTER TABLE names ADD published INTEGER NOT NULL DEFAULT 0;

CREATE TABLE outbox (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  name TEXT NOT NULL UNIQUE,
  snapshot INTEGER NOT NULL REFERENCES snapshots,
  replace INTEGER NOT NULL
) STRICT;
CREATE INDEX outbox_by_snapshot ON outbox (snapshot);

CREATE TABLE boots (
  layer INTEGER PRIMARY KEY REFERENCES layers ON DELETE CASCADE,
  extents BLOB NOT NULL,
  published_with TEXT NOT NULL
) STRICT;

CREATE TABLE checkpoints (
  snapshot INTEGER PRIMARY KEY REFERENCES snapshots,
  memory INTEGER NOT NULL REFERENCES snapshots,
  description TEXT NOT NULL
) STRICT;
CREATE INDEX checkpoints_by_memory ON checkpoints (memory);

CREATE TABLE restores (
  attachment INTEGER PRIMARY KEY REFERENCES attachments ON DELETE CASCADE,
  memory TEXT NOT NULL,
  directory TEXT NOT NULL
) STRICT;
CREATE INDEX restores_by_memory ON restores (memory);
)"};

}  // namespace

void prepare_schema(Database& database) {
  const auto version = database.value<std::size_t>("PRAGMA user_version").value_or(0);
  if (version > kMigrations.size()) {
    fail(ErrorCode::unsupported, "the catalog has format {}, and this Lamella reads {}; upgrade it",
         version, kMigrations.size());
  }
  // Deleted rows are overwritten, so that a purged tenant's config does not linger.
  database.run_script(
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
      "PRAGMA wal_autocheckpoint = 128; PRAGMA journal_size_limit = 1048576;"
      "PRAGMA secure_delete = ON");
  std::string script;
  for (std::size_t step = version; step < kMigrations.size(); ++step) script += kMigrations[step];
  if (script.empty()) return;
  database.run_script(
      fmt::format("BEGIN; {} PRAGMA user_version = {}; COMMIT", script, kMigrations.size()));
}

}  // namespace lamella::catalog
