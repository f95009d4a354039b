#include "remote/puller.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>

#include "block/flatten.h"
#include "catalog/layer_gone.h"
#include "catalog/reader.h"
#include "catalog/refs.h"
#include "layers/merging.h"
#include "os/on_exit.h"
#include "os/size_text.h"
#include "store/parallel.h"
#include "store/refs.h"
#include "store/retries.h"

namespace lamella::remote {
namespace {

using namespace std::chrono_literals;

// The part of a stored stack that this host has to record.
struct Arrival {
  const store::LayerStack& stored;
  // This local layer has the content of the stored layers beneath the fresh ones.
  std::optional<LayerId> base;
  std::vector<layers::MergedLayer> fresh;
};

// A ref that is unchanged after the pin shows that its layers exist, and the pin then keeps them.
std::pair<store::Ref, store::Manifest> find_and_hold(const StoreAccess& store, store::Hold& hold,
                                                     const std::string& name,
                                                     const Progress& progress) {
  const auto deadline = std::chrono::steady_clock::now() + store.settings.deadline;
  store::Retries retries{store.link.stop(),
                         format_error("'{}' keeps changing in the store; try again", name),
                         progress};
  for (store::FoundRef found = store::require_ref(store.link, name);;) {
    std::optional<store::Manifest> manifest;
    std::exception_ptr damage;
    try {
      manifest = store::read_manifest(store.link, found.whole());
    } catch (const store::Damaged&) {
      damage = std::current_exception();
    }
    const bool condemned =
        manifest && !hold.pin_for_reading(store::units_of(manifest->all_layers())).empty();
    const store::Version before =
        std::exchange(found, store::require_ref(store.link, name)).version;
    if (found.version != before) {
      retries.pause();
      continue;
    }
    if (damage) std::rethrow_exception(damage);
    if (!condemned) return {found.whole(), std::move(*manifest)};

    // It was published during a collection, which has yet to spare it.
    if (std::chrono::steady_clock::now() > deadline) {
      fail(ErrorCode::busy, "an unfinished collection holds '{}' back; run 'lamella gc --store'",
           name);
    }
    progress(0, 1);
    std::this_thread::sleep_for(
        std::min<std::chrono::milliseconds>(200ms, store.settings.deadline));
  }
}

bool reads_as(const catalog::Reader& reader, const catalog::Snapshot& snapshot,
              const store::LayerStack& stored) {
  if (snapshot.size_bytes != stored.size_bytes) return false;
  if (!snapshot.top_layer || stored.layers.empty())
    return !snapshot.top_layer && stored.layers.empty();
  const auto stack = reader.stored_stack(reader.find_layer(*snapshot.top_layer).value().stored);
  return !stack.empty() && stack.back().content == stored.layers.back().content;
}

bool holds_the_same(const catalog::Reader& reader, const catalog::Snapshot& snapshot,
                    const store::Manifest& manifest) {
  const auto checkpoint = reader.checkpoint_of(snapshot.id);
  return reads_as(reader, snapshot, manifest.disk) && snapshot.policy.tenant == manifest.tenant &&
         reader.config_of(snapshot.id).value_or("") == manifest.config &&
         checkpoint.has_value() == manifest.memory.has_value() &&
         (!checkpoint || (checkpoint->description == manifest.description &&
                          reads_as(reader, reader.snapshot(checkpoint->memory), *manifest.memory)));
}

// Returns the local snapshot of that name if it is the pulled one. Refuses a name that must stay.
std::optional<catalog::Snapshot> already_here(const catalog::Reader& reader, const store::Ref& ref,
                                              const store::Manifest& manifest, bool replace) {
  const auto disk = reader.find_disk(ref.name);
  const auto named = reader.find_name(ref.name);
  if (const auto id = disk ? disk->parent : named ? std::optional{named->snapshot} : std::nullopt) {
    catalog::Snapshot snapshot = reader.snapshot(*id);
    if (ref.disk == disk.has_value() && holds_the_same(reader, snapshot, manifest)) return snapshot;
  }
  if (disk || ref.disk) reader.require_unused(ref.name);
  if (named && !named->published && !replace) {
    fail(ErrorCode::exists,
         "'{}' stands here for something that is not in the store; tag that under another name, "
         "and pass --replace",
         ref.name);
  }
  return std::nullopt;
}

// Also points our layers at the store's present copies, which may be repairs of the ones they knew.
void adopt_stored_layers(catalog::Transaction& transaction, const store::LayerStack& stored,
                         const store::Hold& hold) {
  const std::span layers{stored.layers};
  for (std::size_t i = 0;
       i < layers.size() && !hold.damaged().contains(store::layer_unit(layers[i])); ++i) {
    const auto local = transaction.find_layer_like(layers[i]);
    if (local && local->stored != layers[i].id)
      transaction.put_stored(local->id, layers.first(i + 1));
  }
}

Arrival prepare_arrival(const Puller::Deps& deps, const StoreAccess& store,
                        const store::LayerStack& stored, const Progress& progress) {
  Arrival arrival{stored};
  std::size_t known = stored.layers.size();
  for (const auto reader = deps.catalog.read(); known > 0; --known) {
    if (const auto local = reader.find_layer_like(stored.layers[known - 1])) {
      arrival.base = local->id;
      break;
    }
  }
  // Each layer holds several leaves of its index in memory, and a few files open.
  constexpr std::size_t kLayersAtOnce = 24;
  const auto fresh = std::span{stored.layers}.subspan(known);
  arrival.fresh.resize(fresh.size());
  std::mutex reporting;
  const Progress in_turn = [&](std::uint64_t done, std::uint64_t total) {
    const std::scoped_lock lock{reporting};
    progress(done, total);
  };
  store::in_parallel(fresh.size(), store.link.width(kLayersAtOnce), [&](std::size_t i) {
    arrival.fresh[i] = deps.lazy_layers.make_lazy_layer(store, fresh[i], in_turn);
  });
  return arrival;
}

catalog::Snapshot record_arrival(catalog::Transaction& transaction, Arrival& arrival,
                                 const store::Manifest& manifest) {
  std::optional<LayerId> top = arrival.base;
  if (top && !transaction.find_layer(*top)) throw catalog::LayerGone{};
  std::size_t height = arrival.stored.layers.size() - arrival.fresh.size();
  for (layers::MergedLayer& layer : arrival.fresh) {
    layer.record.below = std::exchange(top, layer.record.id);
    transaction.add_layer(layer.record);
    transaction.put_stored(*top, std::span{arrival.stored.layers}.first(++height));
    layer.files->keep();
  }
  return transaction.add_snapshot({.top_layer = top,
                                   .size_bytes = arrival.stored.size_bytes,
                                   .changed_bytes = manifest.changed_bytes,
                                   .created = manifest.created,
                                   .policy = {manifest.tenant}});
}

std::pair<SnapshotId, bool> record_pull(const Puller::Deps& deps, const StoreAccess& store,
                                        const store::Hold& hold, const store::Ref& ref,
                                        const store::Manifest& manifest, bool replace,
                                        const Progress& progress) {
  {
    auto transaction = deps.catalog.begin();
    deps.remote.require_current(store);
    const auto here = already_here(transaction, ref, manifest, replace);
    adopt_stored_layers(transaction, manifest.disk, hold);
    if (manifest.memory) adopt_stored_layers(transaction, *manifest.memory, hold);
    if (here) transaction.set_published({ref.name, here->id, true});
    transaction.commit();
    if (here) return {here->id, false};
  }
  Arrival disk = prepare_arrival(deps, store, manifest.disk, progress);
  auto memory = manifest.memory
                    ? std::optional{prepare_arrival(deps, store, *manifest.memory, progress)}
                    : std::nullopt;

  // Only now, since no other use of the name may have to wait for the store.
  const auto guard = deps.locks.lock({ref.name});
  auto transaction = deps.catalog.begin();
  deps.remote.require_current(store);
  already_here(transaction, ref, manifest, replace);
  const catalog::Snapshot snapshot = record_arrival(transaction, disk, manifest);
  if (!manifest.config.empty()) transaction.put_config(snapshot.id, manifest.config);
  if (memory)
    transaction.put_checkpoint(
        snapshot.id, {record_arrival(transaction, *memory, manifest).id, manifest.description});
  ref.disk ? transaction.put_disk(fork_of(snapshot, ref.name))
           : transaction.put_name({ref.name, snapshot.id, true});
  transaction.commit();
  return {snapshot.id, true};
}

// They count as just used from now on.
std::vector<catalog::FrozenLayer> use_layers_of(const Puller::Deps& deps, SnapshotId id) {
  auto transaction = deps.catalog.begin();
  auto layers = layers_of(transaction, id);
  transaction.note_use(layers);
  transaction.commit();
  return layers;
}

void require_room_in_cache(const StoreAccess& store, std::span<const catalog::FrozenLayer> layers,
                           const std::string& name) {
  std::uint64_t bytes = 0;
  for (const auto& layer : layers) bytes += layer.data_bytes;
  if (bytes <= store.settings.cache_bytes) return;
  fail(ErrorCode::unsupported,
       "'{}' is pulled but stays lazy, since its {} exceed the cache of {}; raise 'store set "
       "--cache-size'",
       name, format_size(bytes), format_size(store.settings.cache_bytes));
}

}  // namespace

bool Puller::stands_on(const StoreAccess& store, const std::string& disk, const store::Ref& ref) {
  store::FoundRef found{.name = ref.name, .ref = ref};
  auto manifest = store::read_current_manifest(store.link, found);
  if (!manifest) return false;
  manifest->memory.reset();
  const auto reader = deps_.catalog.read();
  const auto record = reader.find_disk(disk);
  return record && record->parent &&
         holds_the_same(reader, reader.snapshot(*record->parent), *manifest);
}

model::RemoteState state_of(const store::Ref& ref) {
  using enum model::Kind;
  const bool is_snapshot = ref.name.find('@') != std::string::npos;
  return {.kind = ref.disk      ? disk
                  : is_snapshot ? snapshot
                                : image,
          .size_bytes = ref.size_bytes,
          .changed_bytes = ref.changed_bytes,
          .created = {ref.created},
          .checkpoint = ref.checkpoint,
          .tenant = ref.tenant,
          .host = ref.host};
}

Pulled Puller::pull(const std::string& name, const PullOptions& options, const Progress& progress) {
  store::ref_key(name);
  deps_.reserve.require();
  const StoreAccess store = deps_.remote.access();
  const OnExit trim_and_unpin{[&] { deps_.evictor.wake(); }};
  Pulled pulled;
  SnapshotId snapshot{};
  {
    store::Hold hold{store.state->pins, store.link};
    auto found = find_and_hold(store, hold, name, progress);
    if (!options.as_disk.empty()) {
      found.first.name = options.as_disk;
      found.first.disk = true;
      found.first.checkpoint = false;
      found.second.memory.reset();
    }
    // One at a time, so that two pulls of related names share their base.
    const std::scoped_lock lock{pulling_};
    pulled.ref = found.first;
    std::tie(snapshot, pulled.changed) = catalog::despite_merges([&] {
      return record_pull(deps_, store, hold, found.first, found.second, options.replace, progress);
    });
  }
  auto layers = use_layers_of(deps_, snapshot);
  if (options.full) {
    require_room_in_cache(store, layers, name);
    deps_.lazy_layers.complete_layers(layers, progress);
    store.state->pins.write(store.link);
    layers = use_layers_of(deps_, snapshot);
  } else {
    deps_.boots.prefetch(snapshot);
  }
  pulled.absent_bytes = deps_.lazy_layers.absent_bytes_of(layers);
  return pulled;
}

}  // namespace lamella::remote
