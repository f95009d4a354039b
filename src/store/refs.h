// Names in the store, and the manifests that they stand for.
#pragma once
#include <vector>

#include "store/documents.h"
#include "store/link.h"

namespace lamella::store {

struct FoundRef {
  std::string name;
  Version version;
  // This is empty if the ref is damaged, and `damage` then says how.
  std::optional<Ref> ref;
  std::string damage;

  // Returns the ref, or throws Damaged.
  const Ref& whole() const;
};

std::optional<FoundRef> find_ref(const Link& link, const std::string& name);
// Like find_ref(), but throws ErrorCode::not_found if there is no such ref.
FoundRef require_ref(const Link& link, const std::string& name);
// Returns the refs sorted by name.
std::vector<FoundRef> list_refs(const Link& link, const std::string& directory = kRefsDirectory);
// The same for the names that match a shell pattern. It reads no other refs, and lists only
// those that start as the pattern does.
std::vector<FoundRef> match_refs(const Link& link, const std::string& pattern);
// Reads the ref's manifest, and checks it against the hash in the ref.
Manifest read_manifest(const Link& link, const Ref& ref);
// A ref may move, and its old manifest be collected, before that has been read. This then updates
// `found` and reads the new one. Returns nothing if the name has been removed.
std::optional<Manifest> read_current_manifest(const Link& link, FoundRef& found);
// Returns a ref to the manifest, if that is written under this id. The caller fills in the ref's
// name, kind and host.
Ref ref_to(const std::string& id, const Manifest& manifest);
// Writes the manifest and returns ref_to() it.
Ref write_manifest(const Link& link, const std::string& id, const Manifest& manifest);

Collection read_collection(const Link& link);

}  // namespace lamella::store
