#include "block/map_log.h"

#include <algorithm>
#include <limits>

namespace lamella::block {
namespace {

constexpr std::uint64_t kShortLogBytes = std::uint64_t{1} << 20;
// A sync is far cheaper when the record lands in space that the file already has.
constexpr std::uint64_t kLogStepBytes = 32768;

}  // namespace

bool MapLog::needs_table() const {
  return log_end_ == 0 ||
         log_end_ - header_.log_offset() > std::max(kShortLogBytes, header_.pages() * kPageBytes);
}

int MapLog::commit_changes(std::span<const StoredExtent> changes) {
  if (const int cause = data_.sync()) return give_up(cause);
  if (changes.empty()) return 0;

  auto record = encode_record(changes, header_.generation, log_end_);
  const std::uint64_t offset = log_end_;
  log_end_ += record.size();
  if (log_end_ > map_.size()) record.resize(next_boundary(log_end_, kLogStepBytes) - offset);
  if (const int cause = map_.write_bytes(offset, record)) return cause;
  return give_up(map_.sync());
}

int MapLog::commit_table(const StateTree& tree, bool sealed) {
  if (const int cause = settle_header()) return cause;
  // The table comes before the data's sync, so that it names no block written after that began.
  MapHeader next;
  const std::uint64_t size = next_boundary(map_.size() - 1, kSectorBytes);
  if (const int cause = write_table(tree, next)) {
    (void)map_.resize(size);  // Or each try would leave its part of a table behind.
    return cause;
  }
  next.sealed = sealed ? 1 : 0;
  if (const int cause = data_.sync()) return give_up(cause);
  if (const int cause = map_.sync()) return give_up(cause);
  if (const int cause = write_header(map_, next)) {
    log_end_ = 0;  // Either header may be in force, so the next try settles that first.
    return cause;
  }
  if (const int cause = map_.sync()) return give_up(cause);

  free_old_generation(std::exchange(header_, next));
  log_end_ = header_.log_offset();
  return 0;
}

// An earlier process may have died between writing this header and syncing it. The device would
// then still hold the previous header, whose table we are about to overwrite.
int MapLog::settle_header() {
  if (log_end_ != 0 || header_.generation == MapHeader{}.generation) return 0;
  if (const int cause = write_header(map_, header_)) return cause;
  return give_up(map_.sync());  // Settles which table may be overwritten.
}

int MapLog::write_table(const StateTree& tree, MapHeader& written) {
  const auto write_within = [&](std::uint64_t offset, std::uint64_t limit) {
    TableWriter table{map_, header_.generation + 1, offset, limit};
    const std::uint64_t faults = tree.faults();
    for (BlockIndex at = 0; at < kMostBlocks;) {
      const Extent run = tree.run_at(at, kMostBlocks);
      if (tree.faults() != faults) return EIO;
      if (const int cause = table.add(run)) return cause;
      at = run.end;
    }
    const int cause = table.finish();
    written = table.header();
    return cause;
  };
  // Before the generation in force if it fits there, else after it.
  const int cause = write_within(kPageBytes, header_.table_offset);
  if (cause != EOVERFLOW) return cause;
  return write_within(next_boundary(std::max(map_.size(), kPageBytes) - 1, kPageBytes),
                      std::numeric_limits<std::uint64_t>::max());
}

// Only tidies: leftovers fail their checksums, so neither a failure nor a power cut matters.
void MapLog::free_old_generation(const MapHeader& old) {
  if (map_.size() > header_.log_offset()) (void)map_.resize(header_.log_offset());
  if (header_.table_offset > old.table_offset) {
    (void)map_.punch(kPageBytes, header_.table_offset - kPageBytes);
  }
}

}  // namespace lamella::block
