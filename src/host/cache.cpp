#include "host/cache.h"

#include <algorithm>

#include "host/checksums.h"
#include "host/fetcher.h"
#include "store/refs.h"

namespace lamella::host {
namespace {

// An eviction holds up the fetches of its layer, so each is short.
constexpr std::uint64_t kMostEvictedAtOnce = std::uint64_t{64} << 20;

std::vector<catalog::FrozenLayer> eviction_order(Host& host) {
  auto transaction = host.catalog.begin();
  std::set<LayerId> in_use;
  for (const Attachment& attachment : transaction.attachments()) {
    const auto disk = transaction.find_disk(attachment.name);
    for (const auto& layer :
         transaction.stack_of(attachment.snapshot || !disk ? attachment.snapshot : disk->parent)) {
      in_use.insert(layer.id);
    }
  }
  auto layers = transaction.frozen_layers();
  std::erase_if(layers,
                [](const auto& layer) { return layer.stored.empty() || layer.data_bytes == 0; });
  std::ranges::stable_partition(layers,
                                [&](const auto& layer) { return !in_use.contains(layer.id); });
  return layers;
}

// Returns how much it freed, or none if the layer has a reader that would not notice.
std::optional<std::uint64_t> evict(Host& host, LayerId id, std::uint64_t wanted,
                                   const Progress& progress) {
  const auto layer = host.layers.lazy(id);
  const auto may_evict = [&] {
    auto transaction = host.catalog.begin();
    const auto record = transaction.find_layer(id);
    return record && record->lazy && !host.layers.has_unwary_reader(id);
  };
  std::uint64_t freed = 0;
  // The first may find only the empty end of the layer, and the file system's own blocks remain.
  for (int fruitless = 0; freed < wanted && fruitless < 2;) {
    progress(0, 1);
    const std::uint64_t before = host.layers.allocated_bytes(id);
    if (!layer->evict_some(std::min(wanted - freed, kMostEvictedAtOnce), may_evict))
      return std::nullopt;
    const std::uint64_t gain = before - std::min(before, host.layers.allocated_bytes(id));
    freed += gain;
    fruitless = gain == 0 ? fruitless + 1 : 0;
  }
  return freed;
}

// Has the store keep what a whole layer reads as, and records the layer as lazy. False if the store
// has lost it.
bool turn_lazy(Host& host, const StoreAccess& store, const catalog::FrozenLayer& layer) {
  const auto stack = host.catalog.begin().stored_stack(layer.stored);
  store::Hold hold{store.state->pins, store.link};
  const bool sound = !stack.empty() &&
                     hold.rely_on(store::units_of(stack), store::Hold::Purpose::building).empty();
  auto transaction = host.catalog.begin();
  host.remote->require_current(store);
  const auto record = transaction.find_layer(layer.id);
  if (!record || record->stored != layer.stored) return false;
  sound ? transaction.set_lazy(layer.id, true) : transaction.forget_stored(layer.stored);
  transaction.commit();
  return sound;
}

}  // namespace

std::uint64_t cached_bytes(Host& host) {
  auto transaction = host.catalog.begin();
  std::uint64_t bytes = transaction.published_whole_bytes();
  for (const auto& layer : transaction.lazy_layers())
    bytes += host.layers.allocated_bytes(layer.id);
  return bytes;
}

bool trim_cache(Host& host, const Progress& progress) {
  const auto guard = host.locks.lock({kEvictionLock});
  const auto settings = host.remote->settings();
  const std::uint64_t cached = settings ? cached_bytes(host) : 0;
  if (!settings || cached <= settings->cache_bytes) return true;
  // Somewhat more, so that not every fetch brings an eviction.
  std::uint64_t excess = cached - settings->cache_bytes + settings->cache_bytes / 8;
  // This also keeps every block here while the store is down.
  const StoreAccess store = host.remote->access();
  const auto damaged = store::read_collection(store.link).damaged;
  const auto may_be_last_copy = [&](const catalog::FrozenLayer& layer) {
    return !damaged.empty() &&
           std::ranges::any_of(store::units_of(host.catalog.begin().stored_stack(layer.stored)),
                               [&](const auto& unit) { return damaged.contains(unit); });
  };
  bool settled = true;
  for (const catalog::FrozenLayer& layer : eviction_order(host)) {
    const std::uint64_t here = host.layers.allocated_bytes(layer.id);
    if (excess == 0) break;
    if (here == 0 || host.fetcher->is_completing(layer.id) || may_be_last_copy(layer)) continue;
    if (!layer.lazy) {
      hash_layer(host, layer.id, progress);
      if (!turn_lazy(host, store, layer)) continue;
    }
    const auto freed = evict(host, layer.id, excess, progress);
    settled = settled && freed.has_value();
    excess -= std::min(excess, freed.value_or(here));
  }
  if (!settled) host.flattener.consider_all();
  return settled;
}

}  // namespace lamella::host
