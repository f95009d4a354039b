#include "host/pictures.h"

#include <algorithm>

#include "host/naming.h"
#include "host/snapshots.h"

namespace lamella::host {
namespace {

using image::files::Pictures;

// Call it within the transaction that gave the stack, so that no layer goes meanwhile.
void add_picture(Host& host, Pictures::Picture picture,
                 const std::vector<catalog::FrozenLayer>& stack, Pictures& into) {
  for (const auto& layer : stack) {
    const auto id = static_cast<std::uint64_t>(layer.id);
    const auto known = std::ranges::find(into.layers, id, &Pictures::Layer::id);
    picture.stack.push_back(static_cast<std::size_t>(known - into.layers.begin()));
    if (known != into.layers.end()) continue;
    LayerFiles::Descriptors files = host.layers.frozen_descriptors(layer.id);
    into.layers.push_back({id, std::move(files.data), std::move(files.map)});
  }
  into.pictures.push_back(std::move(picture));
}

}  // namespace

Pictures open_picture_of(Host& host, const std::string& ref) {
  const auto guard = host.locks.lock({ref});
  return open_picture_of(host, ref, still_picture(host, ref));
}

Pictures open_picture_of(Host& host, const std::string& ref, const catalog::Snapshot& picture) {
  Pictures pictures;
  auto transaction = host.catalog.begin();
  add_picture(host, {ref, picture.size_bytes}, transaction.stack_of(picture.id), pictures);
  return pictures;
}

Pictures open_pictures_to_compare(Host& host, const std::string& before, const std::string& after) {
  const auto guard = host.locks.lock({before, after});
  {
    auto transaction = host.catalog.begin();
    resolve(transaction, after);  // A wrong name must not cost the other disk a snapshot.
  }
  const catalog::Snapshot was = still_picture(host, before);
  const catalog::Snapshot is = before == after ? was : still_picture(host, after);
  Pictures pictures;
  auto transaction = host.catalog.begin();
  const auto stacks = transaction.stacks_to_compare(was.id, is.id);
  add_picture(host, {before, was.size_bytes}, stacks[0], pictures);
  add_picture(host, {after, is.size_bytes}, stacks[1], pictures);
  return pictures;
}

}  // namespace lamella::host
