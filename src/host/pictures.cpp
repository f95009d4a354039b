#include "host/pictures.h"

#include <algorithm>

#include "host/naming.h"
#include "host/snapshots.h"

namespace lamella::host {

using image::files::Pictures;

Pictures open_pictures(Host& host, const std::vector<std::string>& refs) {
  const auto guard = host.locks.lock(refs);
  {
    // So that a wrong name costs no other disk a snapshot.
    auto transaction = host.catalog.begin();
    for (const auto& ref : refs) resolve(transaction, ref);
  }
  Pictures pictures;
  for (const auto& ref : refs) add_picture(host, ref, still_picture(host, ref), pictures);
  return pictures;
}

void add_picture(Host& host, const std::string& ref, const catalog::Snapshot& picture,
                 Pictures& into) {
  Pictures::Picture added{ref, picture.size_bytes};
  auto transaction = host.catalog.begin();
  for (const auto& layer : transaction.stack_of(picture.id)) {
    const auto id = static_cast<std::uint64_t>(layer.id);
    const auto known = std::ranges::find(into.layers, id, &Pictures::Layer::id);
    added.stack.push_back(static_cast<std::size_t>(known - into.layers.begin()));
    if (known != into.layers.end()) continue;
    LayerFiles::Descriptors files = host.layers.frozen_descriptors(layer.id);
    into.layers.push_back({id, std::move(files.data), std::move(files.map)});
  }
  into.pictures.push_back(std::move(added));
}

}  // namespace lamella::host
