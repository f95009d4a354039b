#include "block/difference.h"

#include <algorithm>

#include "os/error.h"

namespace lamella::block {
namespace {

// Also brings `limit` down to the end of the run.
OwnedRun narrow(StackWalker& walker, BlockIndex first, BlockIndex& limit) {
  OwnedRun run;
  check(walker.run_at(first, limit, run), "cannot read a layer's map");
  limit = run.extent.end;
  return run;
}

}  // namespace

std::vector<Extent> difference(const Stack& before, const Stack& after, BlockIndex limit) {
  // The shared base is asked only where a layer above it speaks, so the cost follows the change.
  const auto [own_before, own_after] = std::ranges::mismatch(*before.frozen, *after.frozen);
  auto unshared = std::make_shared<FrozenLayers>(own_before, before.frozen->end());
  unshared->insert(unshared->end(), own_after, after.frozen->end());
  const Stack above{unshared};
  StackWalker in_above{above};
  StackWalker in_before{before};
  StackWalker in_after{after};

  std::vector<Extent> changed;
  for (BlockIndex first = 0, end = 0; first < limit; first = end) {
    end = limit;
    if (narrow(in_above, first, end).extent.state == BlockState::inherited) continue;
    const Layer* was = narrow(in_before, first, end).owner;
    const Layer* is = narrow(in_after, first, end).owner;
    if (was == is) continue;
    const BlockState state = is != nullptr ? BlockState::data : BlockState::zero;
    if (!changed.empty() && changed.back().end == first && changed.back().state == state) {
      changed.back().end = end;
    } else {
      changed.push_back({first, end, state});
    }
  }
  return changed;
}

}  // namespace lamella::block
