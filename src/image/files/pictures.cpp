#include "image/files/pictures.h"

#include <algorithm>
#include <sstream>

#include "os/error.h"

namespace lamella::image::files {
namespace {

// A parent whose fetch fails ends us, and reports the cause itself.
void ask_parent(const block::Need& need) {
  block::NeedMessage message{.need = need};
  if (::write(Pictures::kNeedDescriptor, &message, sizeof message) < 0 ||
      ::read(Pictures::kNeedDescriptor, &message, sizeof message) <= 0) {
    fail(ErrorCode::failed, "the daemon does not answer; try again");
  }
}

}  // namespace

std::vector<block::Stack> Pictures::open_stacks() const {
  block::FrozenLayers opened;
  for (const Layer& layer : layers) {
    opened.push_back(block::open_frozen(
        layer.duplicate(),
        [ask = fetch, id = layer.id](auto first, auto end) { ask({id, first, end}); }));
  }
  std::vector<block::Stack> stacks;
  for (const Picture& picture : pictures) {
    auto frozen = std::make_shared<block::FrozenLayers>();
    for (const std::size_t place : picture.stack) frozen->push_back(opened.at(place));
    stacks.push_back({frozen});
  }
  return stacks;
}

// "layer ID" or "lazy ID", "picture NAME SIZE", and "on PLACE" for each layer of the picture before
// it.
std::vector<std::string> Pictures::words() const {
  std::vector<std::string> words;
  words.reserve(2 * layers.size());
  for (const Layer& layer : layers)
    words.push_back(fmt::format("{} {}", layer.presence ? "lazy" : "layer", layer.id));
  for (const Picture& picture : pictures) {
    words.push_back(fmt::format("picture {} {}", picture.name, picture.size));
    for (const std::size_t place : picture.stack) words.push_back(fmt::format("on {}", place));
  }
  return words;
}

std::vector<int> Pictures::descriptors() const {
  std::vector<int> all;
  for (const Layer& layer : layers) std::ranges::copy(layer.numbers(), std::back_inserter(all));
  return all;
}

Pictures Pictures::inherited(std::span<const std::string> words) {
  Pictures all{.fetch = ask_parent};
  int fd = kNeedDescriptor;
  for (const std::string& word : words) {
    std::istringstream fields{word};
    std::string kind;
    fields >> kind;
    if (kind == "layer" || kind == "lazy") {
      Layer& layer = all.layers.emplace_back();
      fields >> layer.id;
      layer.data = os::Fd{++fd};
      layer.map = os::Fd{++fd};
      if (kind == "lazy") layer.presence = os::Fd{++fd};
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
