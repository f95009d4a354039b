#include "store/refs.h"

#include <fnmatch.h>

#include <algorithm>
#include <iterator>

#include "model/names.h"
#include "os/encoding.h"
#include "os/libraries/digest.h"
#include "store/parallel.h"
#include "store/retries.h"

namespace lamella::store {

const Ref& FoundRef::whole() const {
  if (!ref) throw Damaged{ref_key(name), false, damage};
  return *ref;
}

std::optional<FoundRef> find_ref(const Link& link, const std::string& name) {
  const std::string key = ref_key(name);
  const auto object = link.get(key);
  if (!object) return std::nullopt;
  FoundRef found{name, object->version};
  try {
    found.ref = link.decode(key, [&] {
      Ref ref = decode_ref(object->bytes);
      expect_well_formed(ref.name == name);
      return ref;
    });
  } catch (const Damaged& damaged) {
    found.damage = damaged.what();
  }
  return found;
}

FoundRef require_ref(const Link& link, const std::string& name) {
  auto found = find_ref(link, name);
  if (!found) fail(ErrorCode::not_found, "the store has no '{}'; see 'lamella ls --remote'", name);
  return std::move(*found);
}

namespace {

std::vector<std::string> ref_names_in(const Link& link, const std::string& prefix) {
  std::vector<std::string> names;
  for (const Listed& listed : link.list(prefix)) {
    if (auto name = name_in_ref_key(listed.key)) names.push_back(std::move(*name));
  }
  return names;
}

std::vector<FoundRef> find_refs(const Link& link, std::vector<std::string> names) {
  std::ranges::sort(names);
  std::vector<std::optional<FoundRef>> found(names.size());
  in_parallel(names.size(), link.width(kSmallCallsAtOnce),
              [&](std::size_t i) { found[i] = find_ref(link, names[i]); });
  std::vector<FoundRef> refs;
  for (auto& one : found) {
    if (one) refs.push_back(std::move(*one));
  }
  return refs;
}

}  // namespace

std::vector<FoundRef> list_refs(const Link& link, const std::string& directory) {
  return find_refs(link, ref_names_in(link, directory));
}

std::vector<FoundRef> match_refs(const Link& link, const std::string& pattern) {
  if (pattern.find('*') == std::string::npos) return find_refs(link, {pattern});
  const std::size_t end = pattern.find_first_of("*?[\\@");
  const std::string start = pattern.substr(0, end);
  const bool is_one_disk = pattern[end] == '@';
  if (is_one_disk || !start.empty()) model::check_name(start);
  auto names = ref_names_in(
      link, is_one_disk ? snapshot_refs_directory(start) : kSnapshotRefsDirectory + start);
  if (pattern.find('@') == std::string::npos) {
    std::ranges::move(ref_names_in(link, kNameRefsDirectory + start), std::back_inserter(names));
  }
  std::erase_if(names, [&](const std::string& name) {
    return ::fnmatch(pattern.c_str(), name.c_str(), 0) != 0;
  });
  return find_refs(link, std::move(names));
}

Manifest read_manifest(const Link& link, const Ref& ref) {
  const std::string key = manifest_key(ref.tenant, ref.manifest);
  const std::string bytes = link.require(key);
  return link.decode(key, [&] {
    expect_well_formed(to_hex(os::sha256(bytes)) == ref.manifest_hash);
    Manifest manifest = decode_manifest(bytes);
    expect_well_formed(manifest.tenant == ref.tenant);
    return manifest;
  });
}

std::optional<Manifest> read_current_manifest(const Link& link, FoundRef& found) {
  for (Retries retries{link.stop(), format_error("'{}' keeps moving; try again", found.name)};;
       retries.pause()) {
    try {
      return read_manifest(link, found.whole());
    } catch (const Damaged& damaged) {
      if (!damaged.missing()) throw;
      auto now = find_ref(link, found.name);
      if (!now) return std::nullopt;
      if (now->version == found.version) throw;
      found = std::move(*now);
    }
  }
}

Ref write_manifest(const Link& link, const std::string& id, const Manifest& manifest) {
  link.put(manifest_key(manifest.tenant, id), encode(manifest));
  return ref_to(id, manifest);
}

Ref ref_to(const std::string& id, const Manifest& manifest) {
  const std::string bytes = encode(manifest);
  return {.tenant = manifest.tenant,
          .manifest = id,
          .manifest_hash = to_hex(os::sha256(bytes)),
          .content = manifest.content(),
          .checkpoint = manifest.memory.has_value(),
          .size_bytes = manifest.disk.size_bytes,
          .changed_bytes = manifest.changed_bytes,
          .created = manifest.created};
}

Collection read_collection(const Link& link) {
  const auto object = link.get(kCollectionKey);
  if (!object) return {};
  return link.decode(kCollectionKey, [&] { return decode_collection(object->bytes); });
}

}  // namespace lamella::store
