#include "layers/lazy_layer.h"

#include <algorithm>
#include <utility>

#include "os/error.h"

namespace lamella::layers {
namespace {

using block::BlockIndex;
using block::Extent;

// Bounds the memory of a long fetch, and what a crash makes us fetch again.
constexpr BlockIndex kMaxUnsyncedBlocks = 65536;
constexpr BlockIndex kScanBlocks = 65536;

constexpr std::string_view kUpdatingLazyLayer = "cannot keep blocks from the store";

bool has_bit(std::span<const std::uint64_t> words, const Extent& extent, BlockIndex block) {
  return (words[block / 64 - extent.first / 64] >> block % 64 & 1) != 0;
}

}  // namespace

LazyLayer::LazyLayer(std::shared_ptr<const block::FrozenLayer> layer,
                     std::shared_ptr<os::File> sums, std::shared_ptr<os::File> presence)
    : blocks_(std::move(layer)),
      sums_(std::move(sums), blocks_.layer().id),
      presence_(std::move(presence)) {
  rebuild_presence();
}

// In place, since workers of an earlier daemon may be reading. It only ever takes bits from them.
void LazyLayer::rebuild_presence() {
  const BlockIndex end = layer().header().end_block;
  const bool is_new = presence_->size() == 0 && sums_.empty();
  if (layer().data->size() < block::start_of(end)) {
    check(layer().data->resize(block::start_of(end)), kUpdatingLazyLayer);
  }
  check(presence_->resize(block::fetched_sum_offset(end, layer().header().data_blocks)),
        kUpdatingLazyLayer);
  block::PresenceHeader found;
  check(presence_->read_bytes(0, std::as_writable_bytes(std::span{&found, 1})), kUpdatingLazyLayer);
  const block::PresenceHeader header{.evictions = found.evictions};
  check(presence_->write_bytes(0, std::as_bytes(std::span{&header, 1})), kUpdatingLazyLayer);

  // A layer that was just pulled has no block yet, and its start must not take longer with its
  // size.
  if (is_new) return;
  blocks_.for_each(0, end, [&](const Extent& extent, std::uint64_t ordinal) {
    const auto sums = sums_.read(ordinal, extent.count());
    mark(extent, [&](std::size_t i) { return sums[i] != 0; });
  });
}

std::vector<std::uint64_t> LazyLayer::read_words(const Extent& extent) const {
  std::vector<std::uint64_t> words((extent.end - 1) / 64 - extent.first / 64 + 1);
  check(presence_->read_bytes(block::presence_offset(extent.first),
                              std::as_writable_bytes(std::span{words})),
        kUpdatingLazyLayer);
  return words;
}

void LazyLayer::mark(const Extent& extent, const std::function<bool(std::size_t)>& is_present) {
  auto words = read_words(extent);
  bool changed = false;
  for (BlockIndex block = extent.first; block < extent.end; ++block) {
    if (has_bit(words, extent, block) == is_present(block - extent.first)) continue;
    words[block / 64 - extent.first / 64] ^= std::uint64_t{1} << block % 64;
    changed = true;
  }
  if (!changed) return;
  check(
      presence_->write_bytes(block::presence_offset(extent.first), std::as_bytes(std::span{words})),
      kUpdatingLazyLayer);
}

std::vector<Extent> LazyLayer::absent(BlockIndex first, BlockIndex end, BlockIndex most) {
  std::vector<Extent> found;
  const auto scan = [&](const Extent& extent, std::uint64_t) {
    const auto words = read_words(extent);
    for (BlockIndex block = extent.first; block < extent.end && most > 0; ++block) {
      if (has_bit(words, extent, block)) continue;
      if (found.empty() || found.back().end != block) {
        found.push_back({block, block, block::BlockState::data});
      }
      ++found.back().end;
      --most;
    }
  };
  end = std::min(end, layer().header().end_block);
  for (BlockIndex at = blocks_.next_from(first); at < end && most > 0;
       at = blocks_.next_from(at + kScanBlocks)) {
    blocks_.for_each(at, std::min(end, at + kScanBlocks), scan);
  }
  return found;
}

std::vector<Extent> LazyLayer::present(BlockIndex first, BlockIndex end) {
  std::vector<Extent> found;
  blocks_.for_each(first, end, [&](const Extent& extent, std::uint64_t) {
    const auto words = read_words(extent);
    for (BlockIndex block = extent.first; block < extent.end; ++block) {
      if (!has_bit(words, extent, block)) continue;
      if (block == extent.first || !has_bit(words, extent, block - 1))
        found.push_back({block, block, block::BlockState::data});
      ++found.back().end;
    }
  });
  return found;
}

void LazyLayer::put(BlockIndex first, std::span<const std::byte> bytes) {
  std::vector<Unsynced> parts;
  BlockIndex count = 0;
  blocks_.for_each(first, first + block::block_at(bytes.size()),
                   [&](const Extent& extent, std::uint64_t ordinal) {
                     Unsynced& part = parts.emplace_back(Unsynced{extent, ordinal});
                     for (BlockIndex block = extent.first; block < extent.end; ++block, ++count) {
                       part.sums.push_back(block::sum_of(
                           bytes.subspan(block::start_of(block - first), block::kBlockBytes)));
                     }
                   });
  ensure(block::start_of(count) == bytes.size());

  std::unique_lock lock{mutex_};
  check(layer().data->write_bytes(block::start_of(first), bytes), kUpdatingLazyLayer);
  for (Unsynced& part : parts) {
    const std::uint64_t at = block::fetched_sum_offset(layer().header().end_block, part.ordinal);
    check(presence_->write_bytes(at, std::as_bytes(std::span{part.sums})), kUpdatingLazyLayer);
    mark(part.extent, [](std::size_t) { return true; });
    unsynced_.push_back(std::move(part));
  }
  unsynced_blocks_ += count;
  const bool due = unsynced_blocks_ >= kMaxUnsyncedBlocks;
  lock.unlock();
  if (!due) return;
  if (const std::unique_lock syncing{sync_mutex_, std::try_to_lock}) sync_locked();
}

std::vector<BlockIndex> LazyLayer::put_matching(BlockIndex first,
                                                std::span<const std::byte> bytes) {
  std::vector<BlockIndex> matching;
  const auto bytes_of = [&](BlockIndex index) {
    return bytes.subspan(block::start_of(index - first), block::kBlockBytes);
  };
  blocks_.for_each(first, first + block::block_at(bytes.size()),
                   [&](const Extent& extent, std::uint64_t ordinal) {
                     const auto sums = sums_.read(ordinal, extent.count());
                     for (BlockIndex index = extent.first; index < extent.end; ++index) {
                       if (sums[index - extent.first] == block::sum_of(bytes_of(index)))
                         matching.push_back(index);
                     }
                   });
  for (const BlockIndex index : matching) put(index, bytes_of(index));
  return matching;
}

bool LazyLayer::needs_sync() {
  const std::scoped_lock lock{mutex_};
  return !unsynced_.empty();
}

void LazyLayer::sync() {
  const std::scoped_lock syncing{sync_mutex_};
  sync_locked();
}

void LazyLayer::sync_locked() {
  std::unique_lock lock{mutex_};
  auto parts = std::exchange(unsynced_, {});
  unsynced_blocks_ = 0;
  lock.unlock();
  if (parts.empty()) return;
  try {
    check(layer().data->sync(), kUpdatingLazyLayer);
    for (const Unsynced& part : parts) sums_.write(part.ordinal, part.sums);
  } catch (const Error&) {
    // The kernel may drop what it failed to write, and that goes for later puts as well.
    lock.lock();
    std::ranges::move(std::exchange(unsynced_, {}), std::back_inserter(parts));
    for (const Unsynced& part : parts) mark(part.extent, [](std::size_t) { return false; });
    throw;
  }
}

void LazyLayer::sync_sums() try { sums_.sync(); } catch (const Error&) {
  // The pages now count as clean, so the next sync would succeed without writing them.
  blocks_.for_each(0, block::kMaxBlocks, [&](const Extent& extent, std::uint64_t ordinal) {
    sums_.write(ordinal, sums_.read(ordinal, extent.count()));
  });
  throw;
}

void LazyLayer::if_whole(const std::function<void()>& on_whole) {
  const std::scoped_lock syncing{sync_mutex_};
  if (!absent(0, block::kMaxBlocks, 1).empty()) return;
  sync_locked();
  sync_sums();
  on_whole();
}

bool LazyLayer::evict(BlockIndex first, BlockIndex end, const std::function<bool()>& may_evict) {
  const std::scoped_lock syncing{sync_mutex_};
  sync_locked();  // Keeps what was fetched outside the range.
  const std::scoped_lock lock{mutex_};
  if (!may_evict()) return false;
  // Those that came in since the sync would otherwise get their checksums back.
  for (const Unsynced& part : std::exchange(unsynced_, {})) {
    mark(part.extent, [](std::size_t) { return false; });
  }
  blocks_.for_each(first, end, [&](const Extent& extent, std::uint64_t ordinal) {
    const auto sums = sums_.read(ordinal, extent.count());
    if (std::ranges::any_of(sums, std::identity{})) {
      sums_.write(ordinal, std::vector<block::Sum>(sums.size()));
    }
    mark(extent, [](std::size_t) { return false; });
  });
  sync_sums();

  block::PresenceHeader header;
  check(presence_->read_bytes(0, std::as_writable_bytes(std::span{&header, 1})),
        kUpdatingLazyLayer);
  ++header.evictions;
  check(presence_->write_bytes(0, std::as_bytes(std::span{&header, 1})), kUpdatingLazyLayer);
  check(layer().data->punch(block::start_of(first), block::start_of(end - first)),
        "cannot evict blocks");
  return true;
}

Extent LazyLayer::next_victims(std::uint64_t bytes) {
  const BlockIndex layer_end = layer().header().end_block;
  const BlockIndex first = next_victim_ < layer_end ? next_victim_ : 0;
  BlockIndex end = first;
  BlockIndex count = 0;
  constexpr BlockIndex kStep = 1024;
  for (; end < layer_end && count < block::blocks_for(bytes);
       end = blocks_.next_from(end + kStep)) {
    for (const Extent& extent : present(end, end + kStep)) count += extent.count();
  }
  next_victim_ = std::min(end, layer_end);
  return {first, next_victim_};
}

}  // namespace lamella::layers
