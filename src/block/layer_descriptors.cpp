#include "block/layer_descriptors.h"

#include "os/files.h"
#include "os/posix_storage.h"

namespace lamella::block {

std::vector<int> FrozenDescriptors::numbers() const {
  std::vector all{data.get(), map.get()};
  if (presence) all.push_back(presence.get());
  return all;
}

FrozenDescriptors FrozenDescriptors::duplicate() const {
  return {id, os::duplicate(data.get()), os::duplicate(map.get()),
          presence ? os::duplicate(presence.get()) : os::Fd{}};
}

std::shared_ptr<const FrozenLayer> open_frozen(FrozenDescriptors files, PartialFile::Fetch fetch) {
  Layer layer{files.id, os::make_posix_file(std::move(files.data)),
              os::make_posix_file(std::move(files.map))};
  if (files.presence) {
    auto partial = std::make_shared<PartialFile>(
        std::move(layer.data), *os::make_posix_file(std::move(files.presence)), std::move(fetch));
    layer.partial = partial.get();
    layer.data = std::move(partial);
  }
  return std::make_shared<const FrozenLayer>(std::move(layer));
}

}  // namespace lamella::block
