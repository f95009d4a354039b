#include "block/window_cache.h"

#include <algorithm>

namespace lamella::block {
namespace {

// A hint lasts one to two of these after the block's last use. Linux keeps a page that is used so
// often, and leaves it dirty for 30 s.
constexpr std::chrono::milliseconds kPeriod{8192};
// A window that is used less than this before its eviction would not repay the mapping.
constexpr std::uint64_t kUsesWorthMapping = 64;
// After a miss, this many reads are taken for misses too.
constexpr unsigned kReadsLeftAfterMiss = 63;

// Calls visit(word, mask) for the blocks that the bytes touch.
template <typename Visit>
void for_each_mask(std::uint64_t at, std::uint64_t bytes, Visit visit) {
  BlockIndex block = block_at(at % WindowCache::kWindowBytes);
  const BlockIndex end = blocks_for(at % WindowCache::kWindowBytes + bytes);
  while (block < end) {
    const BlockIndex stop = std::min(end, next_boundary(block, 64));
    visit(block / 64, ~std::uint64_t{0} >> (64 - (stop - block)) << block % 64);
    block = stop;
  }
}

// Tries the transfer through the mapping, and moves the cursor only if all of it worked.
template <typename Copy>
bool copy_mapped(std::uint64_t at, std::uint64_t bytes, BufferCursor& cursor, Copy copy) {
  BufferCursor attempt = cursor;
  std::size_t within = at % WindowCache::kWindowBytes;
  bool copied = true;
  attempt.advance(bytes, [&](std::byte* start, std::size_t size) {
    copied = copied && copy(within, start, size);
    within += size;
  });
  if (copied) cursor = attempt;
  return copied;
}

}  // namespace

bool WindowCache::RecentBlocks::has_all(std::uint64_t at, std::uint64_t bytes) const {
  std::uint64_t missing = 0;
  for_each_mask(at, bytes, [&](std::size_t i, std::uint64_t mask) {
    missing |= mask & ~(words_[i].now | words_[i].earlier);
  });
  return missing == 0;
}

void WindowCache::RecentBlocks::add(std::uint64_t at, std::uint64_t bytes) {
  for_each_mask(at, bytes, [&](std::size_t i, std::uint64_t mask) { words_[i].now |= mask; });
  uses_ += blocks_for(bytes);
}

void WindowCache::RecentBlocks::begin_period() {
  for (Word& word : words_) word.earlier = std::exchange(word.now, 0);
  earlier_uses_ = std::exchange(uses_, 0);
}

int WindowCache::read(const Layer& layer, os::Access access, std::uint64_t at, std::uint64_t bytes,
                      BufferCursor& out) {
  // A queue cannot tell what a lazy layer lacks.
  const bool may_leave = has_queue_ && layer.partial == nullptr;
  if (may_leave && !maps_) return EAGAIN;
  Slot& slot = slot_for(layer, at);
  const bool hot = slot.cached.uses() >= kUsesWorthMapping && slot.cached.has_all(at, bytes);
  os::Window* window = hot ? window_of(slot, layer, access, at) : nullptr;
  const auto load = [&](std::size_t within, std::byte* to, std::size_t size) {
    return window->load(within, to, size);
  };
  if (window == nullptr || !copy_mapped(at, bytes, out, load)) {
    if (may_leave && reads_to_leave_ > 0) {
      --reads_to_leave_;
      return EAGAIN;
    }
    if (const int cause = layer.data->read(at, out.take(bytes, list_), os::Wait::never)) {
      if (may_leave) reads_to_leave_ = kReadsLeftAfterMiss;
      return cause;
    }
  }
  slot.cached.add(at, bytes);
  return 0;
}

void WindowCache::note_cached(const Layer& layer, std::uint64_t at, std::uint64_t bytes) {
  if (maps_) slot_for(layer, at).cached.add(at, bytes);
}

int WindowCache::write(const Layer& layer, bool overwrite, std::uint64_t at, std::uint64_t bytes,
                       BufferCursor& in) {
  Slot& slot = slot_for(layer, at);
  if (std::exchange(slot.sync_count, sync_count_) != sync_count_) {
    slot.dirty = {};
    slot.unsynced = 0;
  }
  slot.unsynced += blocks_for(bytes);
  unsynced_ += blocks_for(bytes);
  // Once the guest has written a window's worth, dirtying all of it at most doubles the cost.
  const bool hot = overwrite && slot.dirty.uses() >= kWindowBlocks && slot.dirty.has_all(at, bytes);
  os::Window* window = hot ? window_of(slot, layer, os::Access::read_write, at) : nullptr;
  const auto store = [&](std::size_t within, const std::byte* from, std::size_t size) {
    return window->store(within, from, size);
  };
  if (window == nullptr || !copy_mapped(at, bytes, in, store)) {
    if (const int cause = layer.data->write(at, in.take(bytes, list_))) return cause;
  }
  slot.dirty.add(at, bytes);
  slot.cached.add(at, bytes);
  return 0;
}

std::vector<Extent> WindowCache::begin_sync(const Layer& layer) {
  const std::uint64_t ending = sync_count_++;
  if (std::exchange(unsynced_, 0) < 2 * kBacklogSliceBlocks) return {};

  std::vector<std::pair<std::uint32_t, BlockIndex>> windows;
  for (std::size_t i = 0; i < keys_.size(); ++i) {
    if (keys_[i].layer != &layer || slots_[i]->sync_count != ending) continue;
    windows.emplace_back(keys_[i].window, std::min(slots_[i]->unsynced, kWindowBlocks));
  }
  std::ranges::sort(windows);
  std::vector<Extent> slices;
  BlockIndex gathered = 0;
  for (const auto& [window, blocks] : windows) {
    gathered += blocks;
    if (gathered < kBacklogSliceBlocks) continue;
    slices.push_back({slices.empty() ? 0 : slices.back().end, (window + 1) * kWindowBlocks});
    gathered = 0;
  }
  return slices;
}

WindowCache::Windows WindowCache::release(const Layer& layer) {
  Windows released;
  for (std::size_t i = 0; i < keys_.size(); ++i) {
    if (keys_[i].layer != &layer) continue;
    if (slots_[i]->window) released.push_back(std::move(slots_[i]->window));
    keys_[i] = {};
  }
  return released;
}

WindowCache::Slot& WindowCache::slot_for(const Layer& layer, std::uint64_t at) {
  const auto window = static_cast<std::uint32_t>(at / kWindowBytes);
  // Neighbouring windows take different sets, and the odd factor spreads the layers.
  const std::size_t set = (window + window / kSets * 37 + layer.id * 101) % kSets * kWays;
  std::size_t found = set;
  while (found < set + kWays && (keys_[found].layer != &layer || keys_[found].window != window)) {
    ++found;
  }
  if (found == set + kWays) {
    const auto age = [&](const Key& key) {
      return key.layer == nullptr ? ~std::uint32_t{0} : uses_ - key.last_use;
    };
    found = std::ranges::max_element(&keys_[set], &keys_[set] + kWays, {}, age) - keys_.data();
    keys_[found] = {&layer, window};
    slots_[found] = std::make_unique<Slot>();
  }
  keys_[found].last_use = ++uses_;

  Slot& slot = *slots_[found];
  const std::int64_t period = clock_.coarse_time() / kPeriod;
  for (slot.period = std::max(slot.period, period - 2); slot.period < period; ++slot.period) {
    slot.cached.begin_period();
    slot.dirty.begin_period();
  }
  return slot;
}

os::Window* WindowCache::window_of(Slot& slot, const Layer& layer, os::Access access,
                                   std::uint64_t at) const {
  if (!slot.window && maps_)
    slot.window = layer.data->map(at - at % kWindowBytes, kWindowBytes, access);
  return slot.window.get();
}

}  // namespace lamella::block
