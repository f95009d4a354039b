#pragma once
#include <string>
#include <vector>

#include "block/stack.h"
#include "os/fd.h"

namespace lamella::image::files {

// Still pictures of disks. Their open files keep them readable whatever becomes of their names.
struct Pictures {
  struct Layer {
    std::uint64_t id = 0;
    os::Fd data;
    os::Fd map;
  };
  struct Picture {
    std::string name;
    std::uint64_t size = 0;
    // Places in `layers`, oldest first.
    std::vector<std::size_t> stack;
  };

  // One for each picture. Where they share a layer, they share its object. Throws Error.
  std::vector<block::Stack> open_stacks() const;

  // For a child process: the words, and the descriptors that it must get from 3 on.
  std::vector<std::string> words() const;
  std::vector<int> descriptors() const;
  static Pictures inherited(std::span<const std::string> words);

  std::vector<Layer> layers;
  std::vector<Picture> pictures;
};

}  // namespace lamella::image::files
