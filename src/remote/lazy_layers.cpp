#include "remote/lazy_layers.h"

#include <algorithm>
#include <utility>

#include "block/flatten.h"
#include "remote/read_back.h"
#include "remote/relink.h"

namespace lamella::remote {
namespace {

// About as many as a leaf of an index holds.
constexpr std::uint64_t kExtentsPerReport = 16384;

// `list_extents` calls its argument with each extent of the layer, in rising order.
template <typename ListExtents>
layers::MergedLayer lazy_layer_of(layers::LayerFiles& layer_files, const std::string& tenant,
                                  const Progress& progress, ListExtents list_extents) {
  layers::MergedLayer layer{std::make_unique<layers::LayerFiles::NewLayer>(layer_files)};
  const block::Layer files = layer_files.load_new(*layer.files);
  block::FrozenMapWriter map{files};
  std::uint64_t count = 0;
  list_extents([&](const block::Extent& extent) {
    if (count++ % kExtentsPerReport == 0) progress(0, 1);
    map.add(extent);
  });
  map.seal();
  layer.record = layer_files.describe(layer.files->id()).value();
  layer.record.tenant = tenant;
  layer.record.lazy = layer.record.data_bytes > 0;
  return layer;
}

}  // namespace

layers::MergedLayer LazyLayers::make_lazy_layer(const StoreAccess& store, const StoredLayer& stored,
                                                const Progress& progress) {
  return lazy_layer_of(deps_.layers, stored.tenant, progress, [&](const auto& add) {
    store.state->indexes.visit_extents(store.link, stored, add);
  });
}

std::uint64_t LazyLayers::absent_bytes_of(std::span<const catalog::FrozenLayer> layers) {
  std::uint64_t bytes = 0;
  for (const auto& layer : layers) {
    if (layer.lazy)
      bytes +=
          layer.data_bytes - std::min(layer.data_bytes, deps_.layers.allocated_bytes(layer.id));
  }
  return bytes;
}

void LazyLayers::complete_layers(std::span<const catalog::FrozenLayer> layers,
                                 const Progress& progress) {
  // Otherwise room for one of them would be made by evicting another.
  std::vector<LayerId> ids;
  for (const auto& layer : layers) ids.push_back(layer.id);
  const auto kept = deps_.fetcher.begin_completing(ids);
  const std::uint64_t absent = absent_bytes_of(layers);
  if (absent > 0) deps_.reserve.require(absent);
  const std::uint64_t total = absent + 1;
  std::uint64_t done = 0;
  deps_.fetcher.complete(
      ids, [&](std::uint64_t bytes) { progress(std::min(done += bytes, total - 1), total); });
  deps_.on_layers_replaced(false);
}

std::vector<block::Extent> LazyLayers::refetch(LayerId id, std::span<const block::Extent> extents) {
  const StoreAccess store = deps_.remote.access();
  relink_if_collected(deps_.catalog, deps_.remote, store, id);
  std::vector<block::Extent> lacking = deps_.fetcher.refetch(id, extents);
  const auto record = deps_.catalog.read().find_layer(id);
  if (lacking.empty() || !record || record->lazy) return lacking;
  return repair_through_names(deps_.catalog, store, id, *deps_.layers.lazy(id), lacking);
}

bool LazyLayers::replace(const catalog::FrozenLayer& layer, bool fetch_all,
                         const Progress& progress) try {
  const StoreAccess store = deps_.remote.access();
  relink_if_collected(deps_.catalog, deps_.remote, store, layer.id);
  StoredStack stack;
  StoredStack beneath;
  {
    const auto reader = deps_.catalog.read();
    stack = reader.stored_stack(reader.find_layer(layer.id).value_or(layer).stored);
    if (layer.below) beneath = reader.stored_stack(reader.find_layer(*layer.below).value().stored);
  }
  store::Hold hold{store.state->pins, store.link};
  const auto refused = hold.rely_on(store::units_of(stack), store::Hold::Purpose::reading);
  if (!refused.empty()) store.link.fail_as_missing(*refused.begin());
  const auto shared = beneath.empty()
                          ? stack.end()
                          : std::ranges::find(stack, beneath.back().content, &StoredLayer::content);
  const std::span run{shared == stack.end() ? stack.begin() : shared + 1, stack.end()};
  // This reads every leaf, so that a local layer is never given up for a damaged index.
  const layers::MergedLayer fresh =
      lazy_layer_of(deps_.layers, run.back().tenant, progress, [&](const auto& add) {
        store.state->indexes.resolve(store.link, run, 0, block::kMaxBlocks,
                                     [&](const store::Piece& piece) { add(piece.extent); });
      });

  auto transaction = deps_.catalog.begin();
  deps_.remote.require_current(store);
  transaction.set_lazy(layer.id, true);
  if (!transaction.replace_run({&layer, 1}, fresh.record)) return true;
  fresh.files->keep();
  transaction.commit();
  if (fetch_all) complete_layers({&fresh.record, 1}, progress);
  return true;
} catch (const store::Damaged&) {
  return false;
}

bool LazyLayers::has_all(layers::Run run, const Progress& progress) {
  return ReadBack{{deps_.layers, deps_.catalog, deps_.promotion, deps_.damage_reports}, progress}
      .finds_all(run);
}

}  // namespace lamella::remote
