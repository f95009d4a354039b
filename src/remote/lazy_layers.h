#pragma once
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "catalog/catalog.h"
#include "layers/layer_files.h"
#include "layers/merging.h"
#include "layers/store_copies.h"
#include "os/progress.h"
#include "remote/damage_reports.h"
#include "remote/fetcher.h"
#include "remote/promotion.h"
#include "remote/remote.h"
#include "root/reserve.h"

namespace lamella::remote {

// Makes layers whose data is in the store, and fetches the whole of them. Threads: any.
class LazyLayers final : public layers::StoreCopies {
 public:
  struct Deps {
    root::Reserve& reserve;
    layers::LayerFiles& layers;
    catalog::Catalog& catalog;
    Remote& remote;
    Promotion& promotion;
    Fetcher& fetcher;
    DamageReports& damage_reports;
    // Workers may be reading through layers that have been replaced. `stuck`: a guest waits for
    // that.
    std::function<void(bool stuck)> on_layers_replaced;
  };
  explicit LazyLayers(Deps deps) : deps_(std::move(deps)) {}

  // Returns an empty lazy layer with the content of this stored one.
  layers::MergedLayer make_lazy_layer(const StoreAccess& store, const StoredLayer& stored,
                                      const Progress& progress);
  // Returns how much of the layers' data is only in the store.
  std::uint64_t absent_bytes_of(layers::Run layers);
  // Makes these layers independent of the store.
  void complete_layers(layers::Run layers, const Progress& progress);

  std::vector<block::Extent> refetch(LayerId id, std::span<const block::Extent> extents) override;
  bool replace(const catalog::FrozenLayer& layer, bool fetch_all,
               const Progress& progress) override;
  bool has_all(layers::Run run, const Progress& progress) override;

 private:
  Deps deps_;
};

}  // namespace lamella::remote
