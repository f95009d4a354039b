// What the catalog holds. Times are milliseconds since 1970, UTC.
#pragma once
#include <cstdint>
#include <optional>
#include <string>

#include "os/ownership.h"

namespace lamella::catalog {

// Random, so that a layer's files can be made before its record.
enum class LayerId : std::uint64_t {};
enum class SnapshotId : std::int64_t {};
enum class AttachmentId : std::int64_t {};

struct FrozenLayer {
  LayerId id{};
  std::uint64_t data_bytes = 0;
  // It stands for several others.
  bool merged = false;
};

struct Snapshot {
  SnapshotId id{};
  // History: what it was taken on top of.
  std::optional<SnapshotId> parent;
  // Storage: the top of the layers that hold it.
  std::optional<LayerId> top_layer;
  std::uint64_t size_bytes = 0;
  std::uint64_t changed_bytes = 0;
  std::int64_t created = 0;
};

// An image if it has no '@'.
struct SnapshotName {
  std::string name;
  SnapshotId snapshot{};
};

struct Disk {
  std::string name;
  std::optional<SnapshotId> parent;
  std::uint64_t size_bytes = 0;
  // Made on first attach, so that a fork costs one record and no files.
  std::optional<LayerId> live_layer;
  // Set while a snapshot is under way. The disk then reads through both, this one on top.
  std::optional<LayerId> next_layer;
  std::int64_t created = 0;
};

// A process of this boot, told from later ones with its pid by its start time.
struct Lease {
  std::int64_t pid = 0;
  std::uint64_t start_time = 0;
};

// A file system on a host directory, which lies on an attachment's file.
struct Mount {
  // What was asked for. The attachment may serve a throwaway fork of it.
  std::string ref;
  std::string directory;
  bool made_directory = false;
};

struct Attachment {
  AttachmentId id{};
  std::string name;
  // Set for an image or a snapshot, which it keeps alive even if the name moves.
  std::optional<SnapshotId> snapshot;
  std::string transport;
  std::string path;
  bool unsafe_cache = false;
  // The disk goes when the attachment does.
  bool throwaway = false;
  std::optional<Lease> lease;
  std::string boot_id;
  // For the file transport: there was no file at `path`, so it goes when the attachment does.
  bool made_path = false;
  std::optional<Mount> mount;
  // Of the socket or file.
  os::Ownership ownership;
};

}  // namespace lamella::catalog
