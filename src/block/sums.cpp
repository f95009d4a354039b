#include "block/sums.h"

// On x86 this header makes the same call use the widest vectors that the CPU has.
#ifdef __x86_64__
#include <xxh_x86dispatch.h>
#else
#include <xxhash.h>
#endif

#include <algorithm>

#include "os/error.h"

namespace lamella::block {
namespace {

struct SumsHeader {
  std::uint64_t magic = 0x4d55534c454d414c;  // "LAMELSUM"
  std::uint64_t version = 1;

  bool operator==(const SumsHeader&) const = default;
};

// A layer with no more extents than this has a milestone at each, so a block's number takes no I/O.
constexpr std::uint64_t kExtentsAllKnown = 16384;
// Beyond that, this bounds the walk to any block.
constexpr std::uint64_t kMaxRunsPerMilestone = 32;

std::uint64_t offset_of_sum(std::uint64_t ordinal) {
  return sizeof(SumsHeader) + ordinal * sizeof(Sum);
}

void check_sums(int cause, std::uint64_t layer_id) {
  if (cause != 0) check(cause, fmt::format("cannot use the checksums of layer {}", layer_id));
}

void check_map(int cause, std::uint64_t layer_id) {
  if (cause == kDamaged) {
    fail(ErrorCode::damaged, "the map of layer {} is damaged; run 'lamella verify'", layer_id);
  }
  check(cause, "cannot read a layer's map");
}

}  // namespace

Sum sum_of(std::span<const std::byte> block) {
  return std::max<Sum>(XXH3_64bits(block.data(), block.size()), 1);
}

SumsFile::SumsFile(std::shared_ptr<os::File> file, std::uint64_t layer_id)
    : file_(std::move(file)), layer_id_(layer_id) {
  if (file_->size() == 0) {
    restore_header(*file_, layer_id);
    return;
  }
  SumsHeader found;
  check_sums(file_->read_bytes(0, std::as_writable_bytes(std::span{&found, 1})), layer_id);
  if (found != SumsHeader{}) {
    fail(ErrorCode::damaged,
         "the checksums of layer {} are damaged or too new; run 'lamella verify'", layer_id);
  }
}

bool SumsFile::restore_header(os::File& file, std::uint64_t layer_id) {
  const SumsHeader ours;
  SumsHeader found;
  if (file.read_bytes(0, std::as_writable_bytes(std::span{&found, 1})) == 0 && found == ours) {
    return false;
  }
  check_sums(file.write_bytes(0, std::as_bytes(std::span{&ours, 1})), layer_id);
  return true;
}

bool SumsFile::empty() const { return file_->size() <= offset_of_sum(0); }

std::vector<Sum> SumsFile::read(std::uint64_t ordinal, std::size_t count) const {
  std::vector<Sum> sums(count);
  check_sums(read_into(ordinal, sums, os::Wait::as_needed), layer_id_);
  return sums;
}

int SumsFile::read_into(std::uint64_t ordinal, std::span<Sum> out, os::Wait wait) const noexcept {
  int cause = file_->read_bytes(offset_of_sum(ordinal), std::as_writable_bytes(out), wait);
  if (cause != ENODATA) return cause;
  // The file ends before the last of them. A confined reader may not ask where.
  std::ranges::fill(out, 0);
  for (Sum& known : out) {
    Sum sum = 0;
    cause = file_->read_bytes(offset_of_sum(ordinal++), std::as_writable_bytes(std::span{&sum, 1}),
                              wait);
    if (cause != 0) break;
    known = sum;
  }
  return cause == ENODATA ? 0 : cause;
}

void SumsFile::write(std::uint64_t ordinal, std::span<const Sum> sums) {
  check_sums(file_->write_bytes(offset_of_sum(ordinal), std::as_bytes(sums)), layer_id_);
}

void SumsFile::sync() { check_sums(file_->sync(), layer_id_); }

DataBlocks::DataBlocks(std::shared_ptr<const FrozenLayer> layer, BadPages bad_pages)
    : layer_(std::move(layer)) {
  const MapHeader& header = layer_->header();
  const std::uint64_t stride =
      std::min(header.extents / kExtentsAllKnown + 1, kMaxRunsPerMilestone);
  // Passes a page's runs of data to `visit`.
  const auto for_data_in = [&](std::uint64_t index, const auto& visit) {
    TablePage page;
    const int cause = read_page(*layer_->map, header, index, page, os::Wait::as_needed);
    if (bad_pages == BadPages::refuse || cause != kDamaged) check_map(cause, layer_->id);
    if (cause != 0) return false;
    for (const StoredExtent& run : page.extents()) {
      if (run.extent().state == BlockState::data) visit(run);
    }
    return true;
  };
  std::uint32_t ordinal = 0;
  std::uint64_t runs = 0;
  const auto number = [&](const StoredExtent& run) {
    if (runs++ % stride == 0) milestones_.push_back({run.first, run.first + run.count, ordinal});
    ordinal += run.count;
  };
  const auto count_back = [&](const StoredExtent& run) { ordinal -= run.count; };
  for (std::uint64_t index = 0; index < header.pages(); ++index) {
    if (for_data_in(index, number)) continue;
    ordinal = static_cast<std::uint32_t>(header.data_blocks);
    runs = 0;
    std::uint64_t last_bad = header.pages() - 1;
    while (last_bad > index && for_data_in(last_bad, count_back)) --last_bad;
    index = last_bad;
  }
  milestones_.shrink_to_fit();
}

const DataBlocks::Milestone& DataBlocks::milestone_before(BlockIndex block) const {
  return *std::prev(std::ranges::upper_bound(
      milestones_, block, {}, [](const Milestone& one) { return BlockIndex{one.block}; }));
}

int DataBlocks::ordinal_of(BlockIndex block, os::Wait wait, std::uint64_t& ordinal) const noexcept {
  const Milestone& milestone = milestone_before(block);
  TableCursor cursor{*layer_, wait};
  ordinal = milestone.ordinal;
  Extent run{milestone.block, milestone.end, BlockState::data};
  while (run.end <= block) {
    if (run.state == BlockState::data) ordinal += run.count();
    if (const int cause = cursor.run_at(run.end, kMaxBlocks, run)) return cause;
  }
  ordinal += block - run.first;
  return run.state == BlockState::data ? 0 : kDamaged;
}

Extent DataBlocks::run_at(TableCursor& cursor, BlockIndex first) const {
  Extent run;
  check_map(cursor.run_at(first, kMaxBlocks, run), layer_->id);
  return run;
}

BlockIndex DataBlocks::next_from(BlockIndex block) const {
  if (block >= layer_->header().end_block) return kMaxBlocks;
  TableCursor cursor{*layer_, os::Wait::as_needed};
  const Extent run = run_at(cursor, block);
  return run.state == BlockState::data ? block : run.end;
}

void DataBlocks::for_each(BlockIndex first, BlockIndex end, const Visit& visit) const {
  TableCursor cursor{*layer_, os::Wait::as_needed};
  end = std::min(end, layer_->header().end_block);
  const Milestone& milestone = milestone_before(first);
  BlockIndex block = milestone.block;
  std::uint64_t ordinal = milestone.ordinal;
  while (block < end) {
    const Extent run = run_at(cursor, block);
    block = run.end;
    if (run.state != BlockState::data) continue;
    const BlockIndex stop = std::min(end, run.end);
    for (BlockIndex at = std::max(first, run.first); at < stop; at += kStepBlocks) {
      visit({at, std::min(stop, at + kStepBlocks), BlockState::data}, ordinal + at - run.first);
    }
    ordinal += run.count();
  }
}

}  // namespace lamella::block
