// A stored layer's index: a root page, and beneath it leaves unless the root is itself the one
// leaf. Beside each leaf lie its places, which no hash covers, since a repack rewrites them.
// Decoders throw Malformed.
#pragma once
#include <limits>
#include <vector>

#include "block/extent.h"
#include "store/hash.h"

namespace lamella::store {

// Blocks that are zeros, or that follow each other in one frame.
struct IndexRun {
  static constexpr std::uint32_t kZeros = std::numeric_limits<std::uint32_t>::max();

  std::uint32_t first = 0;
  std::uint32_t count = 0;
  // Among the page's frames.
  std::uint32_t frame = kZeros;
  std::uint32_t slot = 0;

  block::BlockIndex end() const { return block::BlockIndex{first} + count; }
};

// The leaf that covers blocks [first, end).
struct IndexChild {
  std::uint32_t first = 0;
  std::uint32_t end = 0;
  Hash hash{};
};

// It has children, or else frames and runs.
struct Page {
  std::vector<IndexChild> children;
  std::vector<Hash> frames;
  std::vector<IndexRun> runs;
};

struct Places {
  struct Entry {
    // Among the packs.
    std::uint32_t pack = 0;
    std::uint32_t offset = 0;
    std::uint32_t length = 0;
  };

  // Adds the pack if it is new.
  std::uint32_t number_of(const std::string& pack);

  std::vector<std::string> packs;
  // One for each of the leaf's frames.
  std::vector<Entry> frames;
};

std::string encode(const Page& page);
std::string encode(const Places& places);
Page decode_page(std::string_view bytes);
Places decode_places(std::string_view bytes);

// Sorted, and merged where they touch: pairs of u32, the first block and the count.
std::string encode_extents(std::vector<block::Extent> extents);
std::vector<block::Extent> decode_extents(std::string_view bytes);

}  // namespace lamella::store
