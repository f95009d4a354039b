// All that a simulated user does, as lines of words: for each, the real operation and its promise.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "unit/crash/life.h"

namespace lamella::crash {

// Of a new disk.
inline constexpr std::size_t kDiskSectors = 64;

class Command {
 public:
  explicit Command(const std::string& line);

  // Adds the outcome in which it has happened. Returns the name of any copy that it changes.
  std::optional<std::string> promise(Promises& promises) const;
  // Throws Error.
  void run(Life& life) const;
  // After a failure or a kill, which may have come before its commit or after.
  bool needs_retry(Life& life, bool happened) const;
  // A full host makes such a one wait, not fail.
  bool is_guests() const;

 private:
  std::vector<std::string> words_;
};

}  // namespace lamella::crash
