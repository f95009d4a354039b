// Ranged reads of packs. No block leaves here unless its frame has the id that the index asks for.
#pragma once
#include <exception>
#include <unordered_map>

#include "store/index_reader.h"

namespace lamella::store {

// Compressed frames that are at hand, by id.
using FramesAtHand = std::unordered_map<Hash, std::string_view, ByPrefix>;

struct FetchedFrame {
  // Places among the pieces that were asked for.
  std::span<const std::size_t> pieces;
  std::string_view compressed;
  std::string_view blocks;
};

// Gets each frame of these pieces of data once, in as few requests as pay. `visit` is called from
// several threads. Returns for each piece why it could not be had, or null.
std::vector<std::exception_ptr> fetch_frames(const Link& link, std::span<const Piece> pieces,
                                             const FramesAtHand& at_hand,
                                             const std::function<void(const FetchedFrame&)>& visit);

// The object that a failure is about, if it is about one.
std::optional<Damaged> damage_in(const std::exception_ptr& failure);

struct ReadFailure {
  block::Extent extent;
  std::exception_ptr cause;
};

struct BlockRead {
  std::span<const StoredLayer> stack;
  // In rising order, and few enough to hold in memory.
  std::span<const block::Extent> wanted;
  // Worth having too, but only where they come in the same frames.
  std::span<const block::Extent> welcome;
  const FramesAtHand* at_hand = nullptr;
};

// Hands over what can be had, and returns what cannot. Blocks that the stack has as zeros or not at
// all are among the failures. Throws if the store cannot be reached.
std::vector<ReadFailure> read_blocks(
    const Link& link, IndexReader& indexes, const BlockRead& read,
    const std::function<void(block::BlockIndex first, std::span<const std::byte>)>& deliver);

}  // namespace lamella::store
