#include "block/window_cache.h"

namespace lamella::block {
namespace {

// Shorter than the 30 s after which Linux cleans a dirty page by itself.
constexpr std::chrono::seconds kHintLifetime{10};
// A window that is read less than this before its eviction would not repay the mapping.
constexpr std::uint64_t kReadsWorthMapping = 64;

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

bool WindowCache::BlockSet::has_all(std::uint64_t at, std::uint64_t bytes) const {
  std::uint64_t missing = 0;
  for_each_mask(at, bytes,
                [&](std::size_t i, std::uint64_t mask) { missing |= mask & ~words_[i]; });
  return missing == 0;
}

void WindowCache::BlockSet::add(std::uint64_t at, std::uint64_t bytes) {
  for_each_mask(at, bytes, [&](std::size_t i, std::uint64_t mask) { words_[i] |= mask; });
}

int WindowCache::read(const Layer& layer, os::Access access, std::uint64_t at, std::uint64_t bytes,
                      BufferCursor& out) {
  Slot& slot = slot_for(layer, at);
  slot.blocks_read += blocks_for(bytes);
  if (slot.blocks_read >= kReadsWorthMapping && slot.cached.has_all(at, bytes)) {
    os::Window* window = window_of(slot, layer, access, at);
    const auto load = [&](std::size_t within, std::byte* to, std::size_t size) {
      return window->load(within, to, size);
    };
    if (window != nullptr && copy_mapped(at, bytes, out, load)) return 0;
  }
  const int cause = layer.data->read(at, out.take(bytes, list_), os::Wait::never);
  if (cause == 0) slot.cached.add(at, bytes);
  return cause;
}

int WindowCache::write(const Layer& layer, bool overwrite, std::uint64_t at, std::uint64_t bytes,
                       BufferCursor& in) {
  Slot& slot = slot_for(layer, at);
  if (slot.sync_count != sync_count_) {
    slot.sync_count = sync_count_;
    slot.blocks_written = 0;
    slot.dirty = {};
  }
  // Once the guest has written a window's worth, dirtying all of it at most doubles the cost.
  if (overwrite && slot.blocks_written >= kWindowBlocks && slot.dirty.has_all(at, bytes)) {
    os::Window* window = window_of(slot, layer, os::Access::read_write, at);
    const auto store = [&](std::size_t within, const std::byte* from, std::size_t size) {
      return window->store(within, from, size);
    };
    if (window != nullptr && copy_mapped(at, bytes, in, store)) return 0;
  }
  const int cause = layer.data->write(at, in.take(bytes, list_));
  if (cause == 0) {
    slot.blocks_written += blocks_for(bytes);
    slot.dirty.add(at, bytes);
    slot.cached.add(at, bytes);
  }
  return cause;
}

WindowCache::Windows WindowCache::release(const Layer& layer) {
  Windows released;
  for (std::size_t i = 0; i < keys_.size(); ++i) {
    if (keys_[i].layer != &layer) continue;
    if (slots_[i].window) released.push_back(std::move(slots_[i].window));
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
    slots_[found] = {};
  }
  keys_[found].last_use = ++uses_;

  Slot& slot = slots_[found];
  const auto now = clock_.coarse_time();
  if (now >= slot.expires) slot = {std::move(slot.window), now + kHintLifetime};
  return slot;
}

os::Window* WindowCache::window_of(Slot& slot, const Layer& layer, os::Access access,
                                   std::uint64_t at) {
  if (!slot.window) slot.window = layer.data->map(at - at % kWindowBytes, kWindowBytes, access);
  return slot.window.get();
}

}  // namespace lamella::block
