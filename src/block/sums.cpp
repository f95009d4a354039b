#include "block/sums.h"

#include <xxhash.h>

#include <algorithm>

#include "os/error.h"

namespace lamella::block {
namespace {

struct SumsHeader {
  std::uint64_t magic = 0x4d55534c454d414c;  // "LAMELSUM"
  std::uint64_t version = 1;
};

// Bounds both the memory for a scattered layer and the walk to any block.
constexpr std::size_t kExtentsPerMilestone = 64;

std::uint64_t offset_of_sum(std::uint64_t ordinal) {
  return sizeof(SumsHeader) + ordinal * sizeof(Sum);
}

void check_sums(int cause, std::uint64_t layer_id) {
  if (cause != 0) check(cause, fmt::format("cannot use the checksums of layer {}", layer_id));
}

}  // namespace

Sum sum_of(std::span<const std::byte> block) {
  return std::max<Sum>(XXH3_64bits(block.data(), block.size()), 1);
}

SumsFile::SumsFile(std::shared_ptr<os::File> file, std::uint64_t layer_id)
    : file_(std::move(file)), layer_id_(layer_id) {
  const SumsHeader ours;
  if (file_->size() == 0) {
    check_sums(file_->write_bytes(0, std::as_bytes(std::span{&ours, 1})), layer_id);
    return;
  }
  SumsHeader found;
  check_sums(file_->read_bytes(0, std::as_writable_bytes(std::span{&found, 1})), layer_id);
  if (found.magic != ours.magic || found.version != ours.version) {
    fail(ErrorCode::damaged,
         "the checksums of layer {} are damaged or too new; run 'lamella verify'", layer_id);
  }
}

std::vector<Sum> SumsFile::read(std::uint64_t ordinal, std::size_t count) const {
  std::vector<Sum> sums(count);
  const std::uint64_t at = offset_of_sum(ordinal);
  const std::size_t there = std::min(count, (std::max(file_->size(), at) - at) / sizeof(Sum));
  check_sums(file_->read_bytes(at, std::as_writable_bytes(std::span{sums}.first(there))),
             layer_id_);
  return sums;
}

void SumsFile::write(std::uint64_t ordinal, std::span<const Sum> sums) {
  check_sums(file_->write_bytes(offset_of_sum(ordinal), std::as_bytes(sums)), layer_id_);
}

void SumsFile::sync() { check_sums(file_->sync(), layer_id_); }

DataBlocks::DataBlocks(std::shared_ptr<const FrozenLayer> layer) : layer_(std::move(layer)) {
  TableCursor cursor{*layer_, os::Wait::as_needed};
  Milestone next{0, 0};
  for (std::size_t runs = 1; next.block < layer_->header().end_block; ++runs) {
    const Extent run = run_at(cursor, next.block);
    next = {run.end, next.ordinal + (run.state == BlockState::data ? run.count() : 0)};
    if (runs % kExtentsPerMilestone == 0) milestones_.push_back(next);
  }
}

Extent DataBlocks::run_at(TableCursor& cursor, BlockIndex first) const {
  Extent run;
  const int cause = cursor.run_at(first, kMostBlocks, run);
  if (cause == EBADMSG) {
    fail(ErrorCode::damaged, "the map of layer {} is damaged; run 'lamella verify'", layer_->id);
  }
  check(cause, "cannot read a layer's map");
  return run;
}

BlockIndex DataBlocks::next_from(BlockIndex block) const {
  if (block >= layer_->header().end_block) return kMostBlocks;
  TableCursor cursor{*layer_, os::Wait::as_needed};
  const Extent run = run_at(cursor, block);
  return run.state == BlockState::data ? block : run.end;
}

void DataBlocks::for_each(BlockIndex first, BlockIndex end, const Visit& visit) const {
  TableCursor cursor{*layer_, os::Wait::as_needed};
  end = std::min(end, layer_->header().end_block);
  auto [block, ordinal] =
      *std::prev(std::ranges::upper_bound(milestones_, first, {}, &Milestone::block));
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
