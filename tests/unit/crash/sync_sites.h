// The places in the source that sync or rename, and which of them a recorded call came through.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "os/fd.h"
#include "os/process.h"
#include "unit/crash/file_system.h"

namespace lamella::crash {

// The text of each line under src/ that makes such a call or calls a wrapper of one, by FILE:LINE.
std::map<std::string, std::string> sites_in_source();

class SiteFinder {
 public:
  SiteFinder();
  ~SiteFinder();

  // FILE:LINE for the return address, and for each call that is inlined there.
  const std::set<std::string>& sites_at(void* caller);
  // Those of all its callers. A sync that SQLite makes also has "SQLite:FILE".
  std::set<std::string> sites_of(const Event& event);

 private:
  std::string ask(std::uintptr_t offset);

  os::Fd socket_;
  std::optional<os::Process> addr2line_;
  std::map<void*, std::set<std::string>> known_;
};

}  // namespace lamella::crash
