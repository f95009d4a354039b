#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <set>

#include "support/settings.h"
#include "unit/crash/commands.h"
#include "unit/crash/scenarios.h"
#include "unit/crash/simulation.h"

namespace lamella::crash {
namespace {

constexpr int kLives = 16;

void print(const Tally& tally) {
  std::puts(fmt::format("{} power cuts and {} kills were recovered and checked; {} calls failed",
                        tally.power_cuts, tally.kills, tally.failed_calls)
                .c_str());
}

TEST(Crashes, LoseNothingThatWasPromised) {
  const std::uint64_t wanted =
      test::setting("LAMELLA_CRASHES", test::is_full_size() ? 100'000 : 1000);
  Tally tally;
  for (std::uint64_t seed = test::first_seed(); tally.power_cuts < wanted; ++seed) {
    ASSERT_NO_THROW(simulate(seed, kLives, tally)) << "LAMELLA_SEED=" << seed;
  }
  print(tally);
  for (const auto& [verb, count] : tally.commands) std::cout << verb << ": " << count << ", ";
  std::cout << '\n';
}

TEST(Crashes, ReplayFromTheirSeed) {
  const auto digest_of = [](std::uint64_t seed) {
    Tally tally;
    simulate(seed, test::is_full_size() ? kLives : 3, tally);
    return tally.digest;
  };
  const std::uint64_t digest = digest_of(test::first_seed());
  EXPECT_NE(digest_of(test::first_seed() + 1), digest);
  EXPECT_EQ(digest_of(test::first_seed()), digest);
}

class Operation : public testing::TestWithParam<std::size_t> {
 protected:
  void TearDown() override { print(tally); }

  // The quick run takes every so many steps, from one that the seed picks.
  static std::uint64_t stride(std::uint64_t quick) { return test::is_full_size() ? 1 : quick; }
  static std::uint64_t first(std::uint64_t quick) {
    return (test::first_seed() - 1) % stride(quick);
  }

  // Only where something has just returned, since the points between are the other tests'.
  Visit cut_power_after_answers() {
    return [this](const History& history, std::size_t from) {
      auto points = crash_points(history, from);
      std::erase_if(points, [&](std::size_t point) {
        const bool is_answer =
            history.events[point - 1].kind == Event::Kind::mark && history.mark_after(point).is_end;
        return !is_answer || (!test::is_full_size() && simulation.random()() % 2 == 0);
      });
      simulation.check_power_cuts(history, points);
    };
  }

  Tally tally;
  Simulation simulation{test::first_seed(), tally};
  const Scenario& scenario = scenarios()[GetParam()];
};

TEST_P(Operation, SurvivesAPowerCutAFailureOrAKillAtEachStep) {
  ScenarioRun run{simulation, scenario};
  run.undisturbed([&](const History& history, std::size_t from) {
    simulation.check_power_cuts(history, crash_points(history, from));
  });
  run.fail_each_call(first(8), stride(8), EIO, cut_power_after_answers());
  if (test::is_full_size() &&
      (scenario.command.empty() || !Command{scenario.command}.is_guests())) {
    run.fail_each_call(0, 1, ENOSPC, cut_power_after_answers());
  }
  run.kill_before_each_sync(first(3), stride(3), cut_power_after_answers());
  if (first(8) == 0) {
    EXPECT_GT(tally.failed_calls, 0U);
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Operation, testing::Range<std::size_t>(0, scenarios().size()),
                         [](const auto& which) { return scenarios()[which.param].name; });

TEST(Crashes, ReachStoresThroughAMapping) {
  Tally tally;
  Simulation simulation{test::first_seed(), tally};
  History history;
  std::size_t first_mark = 0;
  simulation.live(history, [&](Life& life) {
    life.start();
    life.perform("create a");
    life.perform("write-through a 0 8 500");
    life.perform("hammer a 1000");
    simulation.machine().arm(Fault{});  // Any system call would fail it.
    life.write("a", 0, Sectors(8, 2000));
    EXPECT_EQ(simulation.machine().disarm(), std::nullopt);
    first_mark = history.marks.size();
    life.perform("read a");
  });
  std::set<std::uint32_t> found;
  const std::size_t point = history.point_of_mark(first_mark);
  const FileSystem files = history.files_after(point);
  for (int i = 0; i < 60; ++i) {
    const Seen seen =
        simulation.check_power_cut(history, point, files.after_power_cut(simulation.random()));
    found.insert(seen.volumes.at("a").sectors[0]);
  }
  EXPECT_TRUE(found.contains(500));
  EXPECT_TRUE(found.contains(2000));
}

}  // namespace
}  // namespace lamella::crash
