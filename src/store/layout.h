// The keys of a store's objects. docs/internals/formats.md lists them.
//
// A *unit* is what is pinned and collected as a whole: a pack, a manifest, or a layer with all its
// objects. No unit's name is ever used twice, so a deletion can never hit a newer object.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "model/ids.h"
#include "model/stored_layer.h"

namespace lamella::store {

inline constexpr const char* kFormatKey = "format";
inline constexpr const char* kCollectionKey = "collection";
inline constexpr const char* kRefsDirectory = "refs/";
inline constexpr const char* kNameRefsDirectory = "refs/names/";
inline constexpr const char* kSnapshotRefsDirectory = "refs/snapshots/";
inline constexpr const char* kPinsDirectory = "pins/";
inline constexpr const char* kOwnersDirectory = "owners/";
inline constexpr const char* kIntentsDirectory = "intents/";
inline constexpr const char* kProbesDirectory = "probes/";

// Returns the directory of a tenant's objects, which ends in '/'.
std::string space_of(const std::string& tenant);
std::string pack_key(const std::string& tenant, const std::string& id);
std::string manifest_key(const std::string& tenant, const std::string& id);
std::string layer_unit(const StoredLayer& layer);
// Page 0 is the root.
std::string page_key(const StoredLayer& layer, std::uint32_t page);
inline constexpr std::string_view kPlacesSuffix = ".places";
std::string places_key(const StoredLayer& layer, std::uint32_t page);
std::string boot_key(const StoredLayer& layer);

std::string owner_key(const std::string& disk);
std::string ref_key(const std::string& name);
std::string snapshot_refs_directory(const std::string& disk);
// Returns nothing if the key is not that of a ref.
std::optional<std::string> name_in_ref_key(std::string_view key);

// A unit's id is BATCH-NUMBER. The batch is a random name that a host picks for one operation.
bool is_unit_id(std::string_view id);
inline std::string batch_of(const std::string& id) { return id.substr(0, id.find('-')); }

struct Unit {
  enum class Kind : std::uint8_t { layer, manifest, pack };

  // Accepts the name of a unit or the key of any object in one. Returns nothing for other keys.
  static std::optional<Unit> of(std::string_view key);

  Kind kind = Kind::layer;
  std::string tenant;
  std::string id;

  std::string name() const;
  std::string batch() const { return batch_of(id); }
  // Returns the key of the object that is written last and deleted first, and so shows that the
  // unit is complete.
  std::string main_key() const { return kind == Kind::layer ? name() + "/0" : name(); }
};

}  // namespace lamella::store
