#include "worker/pace.h"

#include <gtest/gtest.h>

namespace lamella::worker {
namespace {

using namespace std::chrono_literals;

constexpr Pace::Clock::time_point kMorning{9h};

// Of a caller who always wants more, and looks each millisecond.
int uses_within(Pace& pace, std::uint64_t amount, Pace::Clock::duration time) {
  int uses = 0;
  for (auto now = kMorning; now < kMorning + time; now += 1ms) {
    for (; pace.next_turn() <= now; ++uses) pace.spend(amount, now);
  }
  return uses;
}

TEST(Pace, KeepsTheRateAfterOneShortBurst) {
  Pace pace;
  pace.set_rate(5000);
  EXPECT_NEAR(uses_within(pace, 1, 10s), 50'500, 10);
}

TEST(Pace, LetsThroughWhatIsLargerThanASecondsWorth) {
  Pace pace;
  pace.set_rate(1000);
  EXPECT_EQ(uses_within(pace, 4000, 10s), 3);
}

TEST(Pace, ForgivesTheDebtOfAnotherRateOnly) {
  Pace pace;
  pace.set_rate(1);
  pace.spend(1000, kMorning);
  pace.set_rate(1);
  EXPECT_GT(pace.next_turn(), kMorning + 999s);
  pace.set_rate(2);
  EXPECT_LE(pace.next_turn(), kMorning);
}

}  // namespace
}  // namespace lamella::worker
