#pragma once
#include "store/documents.h"
#include "store/link.h"

namespace lamella::store {

// The right to change the `collection` object, which one host has at a time. A host may take over
// from itself, since it has one daemon; that daemon must keep its own threads apart. Calls throw
// Error.
class CollectorLock {
 public:
  CollectorLock(Link link, const std::string& host);
  CollectorLock(const CollectorLock&) = delete;
  CollectorLock& operator=(const CollectorLock&) = delete;
  // Lets go if it can, leaving the lists as they are in `collection`.
  ~CollectorLock();

  void write();
  void release();

  Collection collection;

 private:
  Link link_;
  std::optional<Version> version_;
};

// Drops a dead host's pins, and its lock if it has it. False if it had neither.
bool forget_host(const Link& link, const std::string& host, bool dry_run = false);

}  // namespace lamella::store
