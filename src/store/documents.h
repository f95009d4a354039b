// The store's JSON objects. Each is one line, followed by a line with its SHA-256. Decoders throw
// Malformed, and check all that will become part of a key, a path or a catalog.
#pragma once
#include <optional>
#include <set>
#include <string>

#include "store/layout.h"

namespace lamella::store {

struct Format {
  // Tells one store from another.
  std::string id;
};

// What a disk reads as.
struct Picture {
  std::uint64_t size_bytes = 0;
  StoredStack layers;
};

struct Manifest {
  std::string tenant;
  Picture disk;
  std::uint64_t changed_bytes = 0;
  std::int64_t created = 0;
  // JSON text, or empty.
  std::string config;
  // For a checkpoint.
  std::optional<Picture> memory;
  std::string description;

  // The disk's layers and then the memory's.
  StoredStack all_layers() const;
  // Equal for two only if they hold the same.
  std::string content() const;
};

// What a name stands for. It repeats what a listing shows.
struct Ref {
  std::string name;
  std::string tenant;
  std::string manifest;
  std::string manifest_hash;
  std::string content;
  // It was pushed from a disk, and is pulled as one.
  bool disk = false;
  bool checkpoint = false;
  std::uint64_t size_bytes = 0;
  std::uint64_t changed_bytes = 0;
  std::int64_t created = 0;
  std::string host;
};

// What one host keeps from collection.
struct PinList {
  // All that is named after these.
  std::set<std::string> batches;
  std::set<std::string> units;

  bool operator==(const PinList&) const = default;
  bool covers(const Unit& unit) const {
    return batches.contains(unit.batch()) || units.contains(unit.name());
  }
};

struct Collection {
  // The host that is collecting, or empty.
  std::string collector;
  // Units that nobody may begin to rely on.
  std::set<std::string> condemned;
  // Units that nothing new may be built on.
  std::set<std::string> damaged;
};

std::string encode(const Format& format);
std::string encode(const Manifest& manifest);
std::string encode(const Ref& ref);
// No two encodings of these are alike, so that a conditional put can tell them apart.
std::string encode(const PinList& pins);
std::string encode(const Collection& collection);

Format decode_format(std::string_view bytes);
Manifest decode_manifest(std::string_view bytes);
Ref decode_ref(std::string_view bytes);
PinList decode_pins(std::string_view bytes);
Collection decode_collection(std::string_view bytes);

}  // namespace lamella::store
