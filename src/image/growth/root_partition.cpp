#include "image/growth/root_partition.h"

#include <array>

#include "image/growth/file_trap.h"
#include "os/blamed_error.h"

namespace lamella::image {
namespace {

// Each read of the program is a step, and so is each few milliseconds without one. A sound table
// takes a few hundred. Unlike a deadline, this does not count the wait for a store.
constexpr int kMaxSteps = 6000;

os::HelperResult run_on_table(const char* verb, ScratchCopy& copy,
                              const std::function<void()>& meanwhile) {
  int steps = 0;
  return run_on_scratch_copy(
      {.arguments = {os::companion_program(kParserProgram), verb}}, copy, [&] {
        if (++steps > kMaxSteps) {
          fail_on_input(ErrorCode::damaged,
                        "reading the partition table does not end; check an export with fdisk");
        }
        meanwhile();
      });
}

// A table is so small that the reserve has room for it.
ScratchCopy copy_for_table(block::BlockingDisk& disk, const os::Path& directory) {
  return {disk, {0, disk.size()}, disk.size(), directory, [](std::uint64_t) {}};
}

}  // namespace

Region find_root(block::BlockingDisk& disk, const os::Path& scratch_directory,
                 const std::function<void()>& meanwhile) {
  std::array<char, block::kSectorBytes> first_sector{};
  disk.read(0, std::as_writable_bytes(std::span{first_sector}));
  if (!is_partitioned(first_sector)) return {0, disk.size()};
  ScratchCopy copy = copy_for_table(disk, scratch_directory);
  const os::HelperResult result = run_on_table(kFindRoot, copy, meanwhile);
  if (const auto root = region_in(result, disk.size())) return *root;
  fail_on_input(ErrorCode::damaged,
                "cannot read the partition table (status {}: {}); check an export with fdisk",
                result.status, result.said);
}

Region grow_root_partition(block::BlockingDisk& disk, const std::string& name,
                           const os::Path& scratch_directory,
                           const std::function<void()>& meanwhile) {
  ScratchCopy copy = copy_for_table(disk, scratch_directory);
  const os::HelperResult result = run_on_table(kGrowRoot, copy, meanwhile);
  const auto root = region_in(result, disk.size());
  if (result.status == kTableIsDamaged) {
    fail_on_input(
        ErrorCode::damaged,
        "cannot grow '{}', as {}; repair a fork of it with fdisk on 'lamella attach --file'", name,
        result.said);
  }
  if (!root) {
    fail(ErrorCode::unsupported,
         "cannot grow '{}', as {}; pass --capacity-only, and use the space from a guest", name,
         result.said.empty() ? "the reader of its partition table crashed" : result.said);
  }
  copy.write_back();
  return *root;
}

}  // namespace lamella::image
