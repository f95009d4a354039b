#include "worker/space_budget.h"

#include <gtest/gtest.h>

namespace lamella::worker {
namespace {

// The stack stays empty, as it does while changes wait inside the disk.
TEST(SpaceBudget, CountsChangesUntilTheyFinishAndThenMeasuresAgain) {
  const block::Stack stack;
  SpaceBudget budget{stack};
  budget.set_limits({.host_bytes = 10, .charged_bytes = 2});
  EXPECT_TRUE(budget.take(5));
  EXPECT_FALSE(budget.take(5));

  budget.set_limits({.host_bytes = 11, .charged_bytes = 2});
  EXPECT_FALSE(budget.take(5));

  budget.settle(5);
  EXPECT_TRUE(budget.take(9));
  EXPECT_FALSE(budget.take(1));
}

}  // namespace
}  // namespace lamella::worker
