#pragma once
#include <vector>

#include "block/stack.h"

namespace lamella::block {

// The blocks below `limit` that may read differently in two stacks of frozen layers, in rising
// order, each with its state in `after`: data or zero. It reads maps and no data, so a block that
// was rewritten with the same bytes counts. A layer in both stacks must be one object.
// Throws Error.
std::vector<Extent> difference(const Stack& before, const Stack& after, BlockIndex limit);

}  // namespace lamella::block
