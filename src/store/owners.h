// How a disk's name passes from host to host, without a clock. It covers DISK and every DISK@NAME.
//
// A publisher records its intent, then reads the owner, then writes the ref. A new owner records
// itself, then reads the intents, and carries out those that it finds. So either the publisher sees
// that it has lost the name, or its write has been made for it and its own then fails. Calls throw
// Error.
#pragma once
#include "store/pins.h"
#include "store/refs.h"

namespace lamella::store {

struct FoundOwner {
  // Open to all where there is no record.
  Owner owner;
  // Holds while the record is as it was found.
  Condition unchanged = Condition::absent();
};

// Throws Damaged, unless `forgiving`: a damaged record then counts as none, and can be replaced.
FoundOwner find_owner(const Link& link, const std::string& disk, bool forgiving = false);
// The disks that have a record.
std::set<std::string> list_owned(const Link& link);

// The host may not publish under the name.
class NameLost : public Error {
 public:
  NameLost(const std::string& name, const Owner& owner);
};

// Writes the ref. False if the intent's condition failed, if its host may not publish under the
// name, or if that has changed hands since the intent's epoch.
bool put_ref(const Link& link, const Intent& intent);

// Makes `host` the owner. On return no other host's write can take effect any more. Fails with
// ErrorCode::busy unless the record is still as it was found.
void take_name(const Link& link, Pins& pins, const std::string& disk, const FoundOwner& found,
               std::uint64_t first_serial);
// Keeps every host from publishing, until one takes the name.
void release_name(const Link& link, const std::string& disk, const std::string& host);
// Opens the name to all again, if the store has nothing left under it.
void open_name_if_unused(const Link& link, const std::string& disk);

// The latest state among DISK and DISK@NAME, leaving out damaged refs.
std::optional<Ref> newest_ref_of(const Link& link, const std::string& disk);
bool has_refs_of(const Link& link, const std::string& disk);

// Removes the intents that interrupted publishers have left.
void drop_dead_intents(const Link& link);

}  // namespace lamella::store
