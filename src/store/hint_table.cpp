#include "store/hint_table.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "os/error.h"

namespace lamella::store {
namespace {

// The first words are a version and the count of entries.
constexpr std::uint64_t kHintVersion = 1;
constexpr std::uint64_t kHeaderWords = 2;
constexpr std::uint64_t kFewestSlots = 4096;
// An entry is a tag from the hash, and beneath it the row. 0 is free.
constexpr int kRowBits = 40;
constexpr std::uint64_t kRowMask = (std::uint64_t{1} << kRowBits) - 1;
// Bounds a search even in a file of rubbish.
constexpr std::uint64_t kLongestProbe = 256;

}  // namespace

HintTable::HintTable(const os::Path& path) : file_(os::open_file(path, O_RDWR | O_CREAT)) {
  const auto words_there = static_cast<std::uint64_t>(::lseek(file_.get(), 0, SEEK_END)) / 8;
  if (words_there <= kHeaderWords || !std::has_single_bit(words_there - kHeaderWords)) return;
  map(words_there - kHeaderWords);
  if (words()[0] != kHintVersion) slots_ = 0;
}

void HintTable::map(std::uint64_t slots) {
  const std::uint64_t bytes = (slots + kHeaderWords) * 8;
  // Allocate now: a store into a hole on a full file system would raise SIGBUS.
  check(::posix_fallocate(file_.get(), 0, static_cast<off_t>(bytes)),
        "cannot size the block table");
  mapping_ = os::Mapping{file_.get(), 0, bytes, os::Access::read_write};
  ::madvise(mapping_.data(), bytes, MADV_RANDOM);
  slots_ = slots;
}

bool HintTable::lacks_room_for(std::uint64_t blocks) const {
  return slots_ == 0 || std::min(words()[1], slots_) + blocks > slots_ / 4 * 3;
}

void HintTable::reset(std::uint64_t blocks) {
  slots_ = 0;
  mapping_ = {};
  if (::ftruncate(file_.get(), 0) != 0) fail_errno("cannot empty the block table");
  map(std::bit_ceil(std::max(kFewestSlots, 2 * blocks)));
  words()[0] = kHintVersion;
}

void HintTable::add(const Hash& block, std::uint64_t row) {
  const std::uint64_t prefix = prefix_of(block);
  for (std::uint64_t step = 0; step < kLongestProbe && slots_ > 0; ++step) {
    std::uint64_t& entry = words()[kHeaderWords + ((prefix + step) & (slots_ - 1))];
    if (entry != 0) continue;
    entry = (prefix & ~kRowMask) | (row & kRowMask);
    ++words()[1];
    return;
  }
}

void HintTable::find(const Hash& block, const std::function<bool(std::uint64_t)>& accept) const {
  const std::uint64_t prefix = prefix_of(block);
  for (std::uint64_t step = 0; step < kLongestProbe && slots_ > 0; ++step) {
    const std::uint64_t entry = words()[kHeaderWords + ((prefix + step) & (slots_ - 1))];
    if (entry == 0 || ((entry ^ prefix) >> kRowBits == 0 && accept(entry & kRowMask))) return;
  }
}

}  // namespace lamella::store
