#include "block/owner_table.h"

#include <algorithm>
#include <bit>

namespace lamella::block {
namespace {

constexpr std::size_t kBudgetBytes = std::size_t{5} << 19;

}  // namespace

OwnerTable::Owner OwnerTable::Region::owner_of(BlockIndex block) const {
  if (bits == 0) return palette[0];
  __builtin_prefetch(palette.data());  // Or its cache miss would follow that of the code.
  const std::uint64_t bit = block % kRegionBlocks * bits;
  return palette[(packed[bit / 64] >> bit % 64) & ((1U << bits) - 1)];
}

void OwnerTable::Region::pack(const Owners& owners) {
  palette.clear();
  for (const Owner owner : owners) {
    if (palette.empty() || palette.back() != owner) palette.push_back(owner);
  }
  std::ranges::sort(palette);
  palette.erase(std::unique(palette.begin(), palette.end()), palette.end());
  palette.shrink_to_fit();

  // A power of two, so that no block's bits straddle two words.
  bits = palette.size() == 1 ? 0 : std::bit_ceil<unsigned>(std::bit_width(palette.size() - 1));
  packed = std::vector<std::uint64_t>(kRegionBlocks * bits / 64);
  std::uint64_t code = 0;
  for (std::size_t i = 0; bits > 0 && i < owners.size(); ++i) {
    if (palette[code] != owners[i]) {
      code = std::ranges::lower_bound(palette, owners[i]) - palette.begin();
    }
    packed[i * bits / 64] |= code << (i * bits % 64);
  }
}

std::size_t OwnerTable::Region::bytes() const {
  return sizeof(Region) + palette.size() * sizeof(Owner) + packed.size() * sizeof(std::uint64_t);
}

const OwnerTable::Region* OwnerTable::find(const FrozenLayers& layers, std::uint64_t index) const {
  const Region* region = slots_[index % kSlots].get();
  const bool fits = region != nullptr && region->index == index && region->depth == layers.size();
  return fits ? region : nullptr;
}

void OwnerTable::expect(const FrozenLayers& layers, BlockIndex block) const {
  const Region* region = find(layers, block / kRegionBlocks);
  if (region == nullptr) return;
  __builtin_prefetch(region->palette.data());
  __builtin_prefetch(region->packed.data() + block % kRegionBlocks * region->bits / 64);
}

const Layer* OwnerTable::known_owner(const FrozenLayers& layers, BlockIndex block) const {
  const Region* region = find(layers, block / kRegionBlocks);
  const Owner owner = region == nullptr ? 0 : region->owner_of(block);
  return owner == 0 ? nullptr : layers[owner - 1].get();
}

std::optional<OwnedRun> OwnerTable::run_at(const FrozenLayers& layers, BlockIndex first,
                                           BlockIndex limit) {
  if (layers.empty()) return OwnedRun{{first, limit, BlockState::zero}};
  const std::uint64_t index = first / kRegionBlocks;
  const Region* region = find(layers, index);
  if (region == nullptr) [[unlikely]] {
    region = load(layers, index);
    if (region == nullptr) return std::nullopt;
  }

  const Owner owner = region->owner_of(first);
  limit = std::min(limit, next_boundary(first, kRegionBlocks));
  BlockIndex end = region->bits == 0 ? limit : first + 1;
  while (end < limit && region->owner_of(end) == owner) ++end;
  if (owner == 0) return OwnedRun{{first, end, BlockState::zero}};
  return OwnedRun{{first, end, BlockState::data}, layers[owner - 1].get()};
}

void OwnerTable::clear() {
  for (std::size_t slot = 0; slot < kSlots; ++slot) take(slot);
}

const OwnerTable::Region* OwnerTable::load(const FrozenLayers& layers, std::uint64_t index) {
  auto region = take(index % kSlots);
  if (!region || region->index != index) region = std::make_unique<Region>(Region{.index = index});
  if (catch_up(*region, layers) != 0) return nullptr;

  bytes_ += region->bytes();
  while (bytes_ > kBudgetBytes) take(next_victim_++ % kSlots);
  slots_[index % kSlots] = std::move(region);
  return slots_[index % kSlots].get();
}

// Paints the layers that the region has not seen over what it knows. So a snapshot costs a cached
// region one lookup, not one for each layer.
int OwnerTable::catch_up(Region& region, const FrozenLayers& layers) {
  const BlockIndex first = region.index * kRegionBlocks;
  const BlockIndex end = first + kRegionBlocks;
  std::optional<Owners> owners;  // Unpacked only if some layer touches part of the region.
  for (; region.depth < layers.size(); ++region.depth) {
    TableCursor cursor{*layers[region.depth], os::Wait::never};
    Extent run{first, first};
    while (run.end < end) {
      if (const int cause = cursor.run_at(run.end, end, run)) return cause;
      if (run.state == BlockState::inherited) continue;
      const auto owner = static_cast<Owner>(run.state == BlockState::data ? region.depth + 1 : 0);
      if (run.count() == kRegionBlocks) {
        region = {.index = region.index, .depth = region.depth, .palette = {owner}};
        owners.reset();
        continue;
      }
      if (!owners) {
        owners.emplace();
        for (BlockIndex i = 0; i < kRegionBlocks; ++i) (*owners)[i] = region.owner_of(i);
      }
      std::fill_n(&(*owners)[run.first - first], run.count(), owner);
    }
  }
  if (owners) region.pack(*owners);
  return 0;
}

std::unique_ptr<OwnerTable::Region> OwnerTable::take(std::size_t slot) {
  if (slots_[slot]) bytes_ -= slots_[slot]->bytes();
  return std::move(slots_[slot]);
}

}  // namespace lamella::block
