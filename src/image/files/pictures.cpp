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

// The layers' ids, and then a word for each picture: its name, its size and its stack.
std::vector<std::string> Pictures::words() const {
  std::vector<std::string> words(1);
  for (const Layer& layer : layers) words[0] += fmt::format("{} ", layer.id);
  for (const Picture& picture : pictures) {
    std::string& word = words.emplace_back(fmt::format("{} {}", picture.name, picture.size));
    for (const std::size_t place : picture.stack) word += fmt::format(" {}", place);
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
  std::istringstream ids{words[0]};
  int fd = 3;
  for (std::uint64_t id = 0; ids >> id; fd += 2) {
    all.layers.push_back({id, os::Fd{fd}, os::Fd{fd + 1}});
  }
  for (const std::string& word : words.subspan(1)) {
    Picture& picture = all.pictures.emplace_back();
    std::istringstream fields{word};
    fields >> picture.name >> picture.size;
    for (std::size_t place = 0; fields >> place;) picture.stack.push_back(place);
  }
  return all;
}

}  // namespace lamella::image::files
