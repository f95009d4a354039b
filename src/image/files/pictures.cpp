#include "image/files/pictures.h"

#include <sstream>

#include "os/error.h"
#include "os/files.h"
#include "os/posix_storage.h"

namespace lamella::image::files {

std::vector<block::Stack> Pictures::open_stacks() const {
  block::FrozenLayers opened;
  for (const Layer& layer : layers) {
    opened.push_back(std::make_shared<const block::FrozenLayer>(
        block::Layer{layer.id, os::make_posix_file(os::duplicate(layer.data.get())),
                     os::make_posix_file(os::duplicate(layer.map.get()))}));
  }
  std::vector<block::Stack> stacks;
  for (const Picture& picture : pictures) {
    auto frozen = std::make_shared<block::FrozenLayers>();
    for (const std::size_t place : picture.stack) frozen->push_back(opened.at(place));
    stacks.push_back({frozen});
  }
  return stacks;
}

// "layer ID", "picture NAME SIZE", and "on PLACE" for each layer of the picture before it.
std::vector<std::string> Pictures::words() const {
  std::vector<std::string> words;
  words.reserve(2 * layers.size());
  for (const Layer& layer : layers) words.push_back(fmt::format("layer {}", layer.id));
  for (const Picture& picture : pictures) {
    words.push_back(fmt::format("picture {} {}", picture.name, picture.size));
    for (const std::size_t place : picture.stack) words.push_back(fmt::format("on {}", place));
  }
  return words;
}

std::vector<int> Pictures::descriptors() const {
  std::vector<int> all;
  for (const Layer& layer : layers) all.insert(all.end(), {layer.data.get(), layer.map.get()});
  return all;
}

Pictures Pictures::inherited(std::span<const std::string> words) {
  Pictures all;
  for (const std::string& word : words) {
    std::istringstream fields{word};
    std::string kind;
    fields >> kind;
    if (kind == "layer") {
      const int fd = 3 + 2 * static_cast<int>(all.layers.size());
      all.layers.push_back({0, os::Fd{fd}, os::Fd{fd + 1}});
      fields >> all.layers.back().id;
    } else if (kind == "picture") {
      Picture& picture = all.pictures.emplace_back();
      fields >> picture.name >> picture.size;
    } else if (!all.pictures.empty()) {
      fields >> all.pictures.back().stack.emplace_back();
    }
  }
  if (all.pictures.empty()) fail(ErrorCode::invalid, "no picture is given; use 'lamella cat'");
  return all;
}

}  // namespace lamella::image::files
