#include "block/state_tree.h"

#include <gtest/gtest.h>

#include "sim_machine.h"

namespace lamella::test {
namespace {

using block::BlockIndex;
using block::BlockState;
using block::Extent;
using block::kMostBlocks;
using block::StateTree;

void set(StateTree& tree, const Extent& extent) {
  ASSERT_EQ(tree.reserve(), 0);
  tree.set(extent);
}

// Close to a multiple of a random power of two, where the tree has its edges.
BlockIndex edgy_block(Random& random) {
  const auto bits = random() % 33;
  return std::min(((random() % 4) << bits) + random() % 3 - random() % 2, kMostBlocks);
}

TEST(StateTree, AgreesWithAListOfRanges) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Random random{seed};
    SimMachine machine;
    machine.most_memory_bytes = 1 << 20;
    StateTree tree{machine.open_memory("tree")};
    // The state from each key up to the next.
    std::map<BlockIndex, BlockState> expected{{0, BlockState::inherited}};
    const auto state_at = [&](BlockIndex at) {
      return std::prev(expected.upper_bound(at))->second;
    };

    for (int step = 0; step < 60; ++step) {
      const auto [first, end] = std::minmax({edgy_block(random), edgy_block(random)});
      if (first == end) continue;
      const auto state = static_cast<BlockState>(random() % 3);
      set(tree, {first, end, state});
      expected[end] = state_at(end);
      expected.erase(expected.lower_bound(first), expected.find(end));
      expected[first] = state;

      for (BlockIndex at = 0; at < kMostBlocks;) {
        auto next = expected.upper_bound(at);
        while (next != expected.end() && next->second == state_at(at)) ++next;
        const Extent run{at, next == expected.end() ? kMostBlocks : next->first, state_at(at)};
        ASSERT_EQ(tree.run_at(at, kMostBlocks), run) << "seed " << seed;
        at = run.end;
      }
    }
  }
}

TEST(StateTree, TakesAWholeDiskInAFewKilobytes) {
  SimMachine machine;
  StateTree tree{machine.open_memory("tree")};
  set(tree, {1, kMostBlocks - 1, BlockState::zero});
  EXPECT_EQ(tree.run_at(1, kMostBlocks).end, kMostBlocks - 1);
  EXPECT_LE(machine.contents.memories["tree"].size(), 32768U);
}

TEST(StateTree, IsResumedOnlyIfTrustedAndInTheSameEra) {
  SimMachine machine;
  const auto leave = [&](bool trusted) {
    StateTree tree{machine.open_memory("tree")};
    set(tree, {5, 6, BlockState::data});
    tree.set_trusted(trusted);
  };
  const auto found = [&] { return StateTree{machine.open_memory("tree")}.run_at(5, 6).state; };

  leave(true);
  EXPECT_EQ(found(), BlockState::data);
  leave(false);
  EXPECT_EQ(found(), BlockState::inherited);
  leave(true);
  ++machine.contents.era;
  EXPECT_EQ(found(), BlockState::inherited);
}

}  // namespace
}  // namespace lamella::test
