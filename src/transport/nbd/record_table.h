#pragma once
#include <cstdint>
#include <span>
#include <vector>

#include "os/mapping.h"
#include "transport/nbd/state.h"

namespace lamella::transport::nbd {

// The records of all connections, in the state file.
class RecordTable {
 public:
  // `end` is State::records_end. Throws Error.
  RecordTable(int file, std::uint32_t& end);

  // Those that are in use, oldest first for each connection.
  std::vector<Record*> in_use() const;
  // It is still Stage::free, and has any other contents.
  Record& take() noexcept;
  void give_back(Record& record) noexcept;
  // Returns the memory of a burst once that is over.
  void trim() noexcept;

 private:
  std::span<Record> records() const noexcept {
    return {reinterpret_cast<Record*>(mapping_.data()), end_};
  }

  int file_;
  std::uint32_t& end_;
  os::Mapping mapping_;
  std::vector<Record*> free_;
};

}  // namespace lamella::transport::nbd
