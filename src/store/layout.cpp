#include "store/layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <vector>

#include "model/names.h"
#include "os/error.h"

namespace lamella::store {
namespace {

constexpr std::array<std::string_view, 3> kKindFolders{"layers", "manifests", "packs"};

std::vector<std::string> parts_of(std::string_view key) {
  std::vector<std::string> parts{""};
  for (const char letter : key) letter == '/' ? parts.emplace_back() : parts.back() += letter;
  return parts;
}

}  // namespace

std::string space_of(const std::string& tenant) {
  return tenant.empty() ? "common/" : "tenants/" + tenant + "/";
}

std::string pack_key(const std::string& tenant, const std::string& id) {
  return Unit{Unit::Kind::pack, tenant, id}.name();
}

std::string manifest_key(const std::string& tenant, const std::string& id) {
  return Unit{Unit::Kind::manifest, tenant, id}.name();
}

std::string layer_unit(const StoredLayer& layer) {
  return Unit{Unit::Kind::layer, layer.tenant, layer.id}.name();
}

std::string page_key(const StoredLayer& layer, std::uint32_t page) {
  return fmt::format("{}/{}", layer_unit(layer), page);
}

std::string places_key(const StoredLayer& layer, std::uint32_t page) {
  return page_key(layer, page).append(kPlacesSuffix);
}

std::string boot_key(const StoredLayer& layer) { return layer_unit(layer) + "/boot"; }

std::string owner_key(const std::string& disk) {
  model::check_name(disk);
  return kOwnersDirectory + disk;
}

std::string snapshot_refs_directory(const std::string& disk) {
  return kSnapshotRefsDirectory + disk + '/';
}

std::string ref_key(const std::string& name) {
  const auto ref = model::Ref::parse(name);
  return ref.snapshot.empty() ? kNameRefsDirectory + ref.base
                              : snapshot_refs_directory(ref.base) + ref.snapshot;
}

std::optional<std::string> name_in_ref_key(std::string_view key) try {
  const auto parts = parts_of(key);
  if (parts.size() != 3 && parts.size() != 4) return std::nullopt;
  const std::string name = parts.size() == 3 ? parts[2] : parts[2] + '@' + parts[3];
  return ref_key(name) == key ? std::optional{name} : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

bool is_unit_id(std::string_view id) {
  return id.size() <= 64 && id.find('-') != std::string_view::npos &&
         id.find_first_not_of("0123456789abcdef-") == std::string_view::npos;
}

std::optional<Unit> Unit::of(std::string_view key) {
  const auto parts = parts_of(key);
  const std::size_t folder = parts[0] == "tenants" ? 2 : 1;
  if (parts.size() < folder + 2 || (folder == 1 && parts[0] != "common")) return std::nullopt;
  const auto* const known = std::ranges::find(kKindFolders, parts[folder]);
  if (known == kKindFolders.end() || !is_unit_id(parts[folder + 1])) return std::nullopt;
  const auto kind = static_cast<Kind>(known - kKindFolders.begin());
  if (parts.size() > folder + (kind == Kind::layer ? 3 : 2)) return std::nullopt;
  return Unit{kind, folder == 2 ? parts[1] : "", parts[folder + 1]};
}

std::string Unit::name() const {
  return fmt::format("{}{}/{}", space_of(tenant), kKindFolders.at(static_cast<std::size_t>(kind)),
                     id);
}

}  // namespace lamella::store
