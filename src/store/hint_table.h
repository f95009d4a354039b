#pragma once
#include <functional>

#include "os/files.h"
#include "os/mapping.h"
#include "store/hash.h"

namespace lamella::store {

// A hash table in a mapped file, from a block's hash to the numbers of rows that may have it. It is
// never synced and nothing rests on it: whoever follows a hint checks it. Threads: one at a time.
class HintTable {
 public:
  // Keeps what the file holds, if that looks like a table. Throws Error.
  explicit HintTable(const os::Path& path);

  // Whether that many more would crowd it.
  bool lacks_room_for(std::uint64_t blocks) const;
  // Empties it, and sizes it for that many. Throws Error.
  void reset(std::uint64_t blocks);

  void add(const Hash& block, std::uint64_t row);
  // Calls `accept` with each hint until it returns true.
  void find(const Hash& block, const std::function<bool(std::uint64_t row)>& accept) const;

 private:
  std::uint64_t* words() const { return reinterpret_cast<std::uint64_t*>(mapping_.data()); }
  void map(std::uint64_t slots);

  os::Fd file_;
  os::Mapping mapping_;
  std::uint64_t slots_ = 0;
};

}  // namespace lamella::store
