// Names in the store, and the manifests that they stand for.
#pragma once
#include <vector>

#include "store/documents.h"
#include "store/link.h"

namespace lamella::store {

// Makes an empty back end a store if `may_create`, and returns the store's id. Throws Error.
std::string open_format(const Link& link, bool may_create);

struct FoundRef {
  std::string name;
  Version version;
  // None if it is damaged, and `damage` then says so.
  std::optional<Ref> ref;
  std::string damage;

  // Throws Damaged.
  const Ref& whole() const;
};

std::optional<FoundRef> find_ref(const Link& link, const std::string& name);
// Throws ErrorCode::not_found in place of none.
FoundRef require_ref(const Link& link, const std::string& name);
// By name.
std::vector<FoundRef> list_refs(const Link& link, const std::string& directory = kRefsDirectory);
// Checked against the ref.
Manifest read_manifest(const Link& link, const Ref& ref);
// Returns a ref for it, of which only the name, kind and host are left to fill in.
Ref write_manifest(const Link& link, const std::string& id, const Manifest& manifest);

Collection read_collection(const Link& link);

}  // namespace lamella::store
