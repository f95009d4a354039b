// A stored layer's index is a root page with leaves beneath it, or a root that is itself the only
// leaf. Each leaf has an object of *places* beside it, which says where in which packs its frames
// lie. No hash covers the places, since a repack rewrites them. Decoders throw Malformed.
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
  // An index into the page's `frames`, or kZeros.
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

// Blocks that are all data or all zeros, whichever frames they are in.
struct IndexExtent {
  std::uint32_t first = 0;
  std::uint32_t end = 0;
  std::uint32_t is_data = 0;
};

// A page has either children, or frames and runs.
struct Page {
  std::vector<IndexChild> children;
  std::vector<Hash> frames;
  std::vector<IndexRun> runs;
  // A page with children may list what their runs cover, so that a pull need not read them.
  std::vector<IndexExtent> extents;
};

struct Places {
  struct Entry {
    // An index into `packs`.
    std::uint32_t pack = 0;
    std::uint32_t offset = 0;
    std::uint32_t length = 0;
  };

  // Returns the pack's index in `packs`, and adds it if it is new.
  std::uint32_t number_of(const std::string& pack);

  std::vector<std::string> packs;
  // One for each of the leaf's frames.
  std::vector<Entry> frames;
};

std::string encode(const Page& page);
std::string encode(const Places& places);
Page decode_page(std::string_view bytes);
Places decode_places(std::string_view bytes);

// Sorts the extents and merges those that touch. Each becomes a pair of u32: its first block and
// its length in blocks.
std::string encode_extents(std::vector<block::Extent> extents);
std::vector<block::Extent> decode_extents(std::string_view bytes);

}  // namespace lamella::store
