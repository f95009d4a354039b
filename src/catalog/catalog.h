#pragma once
#include <array>
#include <functional>
#include <mutex>
#include <vector>

#include "catalog/database.h"
#include "catalog/records.h"

namespace lamella::catalog {

class Transaction;

// Names, lineage and attachments. Threads: any; transactions take turns.
class Catalog {
 public:
  static constexpr int kVersion = 2;
  // Told, after a commit, of layers that nothing refers to any more.
  using OnFreed = std::function<void(const std::vector<LayerId>&)>;

  // Creates it if need be. Throws Error.
  Catalog(const os::Path& path, OnFreed on_freed);

  Transaction begin();

 private:
  friend class Transaction;

  std::mutex mutex_;
  Database database_;
  OnFreed on_freed_;
};

// Changes count only after commit(), and are then durable. A snapshot or layer that loses its last
// reference goes in the same transaction. Everything throws Error.
class Transaction {
 public:
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  void commit();

  // Images, snapshots and disks share one set of names.
  void require_unused(const std::string& name);
  bool is_used(const std::string& name);

  std::optional<Disk> find_disk(const std::string& name);
  std::vector<Disk> disks();
  // Adds the disk or replaces its record, and records any open layer that is new.
  void put_disk(const Disk& disk);
  void remove_disk(const std::string& name);

  Snapshot snapshot(SnapshotId id);
  std::optional<Snapshot> find_snapshot(const std::string& name);
  // With the layer that holds its change, unless nothing changed. It must gain a name, a disk or a
  // child in this transaction.
  Snapshot add_snapshot(std::optional<SnapshotId> parent, std::uint64_t size_bytes,
                        std::optional<FrozenLayer> layer);
  // A container image's config, which holds for all that descends from the snapshot.
  void put_config(SnapshotId id, std::string_view json);
  std::optional<std::string> config_of(std::optional<SnapshotId> id);

  std::vector<SnapshotName> snapshot_names();
  std::vector<std::string> names_of(SnapshotId id);
  // Adds the name or moves it.
  void put_name(const SnapshotName& name);
  void remove_name(const std::string& name);

  // The layers that a snapshot reads through, oldest first, with merged ones where they exist.
  std::vector<FrozenLayer> stack_of(std::optional<SnapshotId> id);
  // The same for two, but merged layers stand only for what both share: a block that differs is
  // then told from one that a merge has copied.
  std::array<std::vector<FrozenLayer>, 2> stacks_to_compare(SnapshotId left, SnapshotId right);
  // Lets `merged` stand for a run of some stack's layers. False if those are gone.
  bool add_merged_layer(const FrozenLayer& merged, LayerId lowest, LayerId highest);
  // Those that no disk or attachment reads through.
  void drop_unused_merged_layers();
  std::vector<LayerId> layers();

  std::vector<Attachment> attachments();
  std::vector<Attachment> attachments_of(const std::string& name);
  // By its socket, its file or the directory that it is mounted on.
  std::optional<Attachment> attachment_at(const std::string& path);
  AttachmentId add_attachment(const Attachment& attachment);
  void remove_attachment(const Attachment& attachment);

 private:
  friend class Catalog;
  explicit Transaction(Catalog& catalog);

  std::vector<FrozenLayer> stack_under(std::optional<LayerId> top, bool with_merged);
  void release(std::optional<SnapshotId> id);
  void release(std::optional<LayerId> id);
  void drop_merged_layer_for(LayerId original);
  void collect();

  Catalog& catalog_;
  std::unique_lock<std::mutex> lock_;
  Database& database_;
  // They lost a reference, perhaps their last.
  std::vector<SnapshotId> released_snapshots_;
  std::vector<LayerId> released_layers_;
  std::vector<LayerId> freed_;
};

std::int64_t now_in_milliseconds();

}  // namespace lamella::catalog
