// Drives the real engine on a simulated machine with seeded, random work, many requests in flight:
// reads, writes, zeroes, flushes, snapshots, forks, rollbacks, merges, and restarts after a kill or
// a power cut. At every call that changes storage it also cuts the power of a copy, and checks what
// is left.
#pragma once
#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>

namespace lamella::test {

struct SimOptions {
  std::uint64_t seed = 0;
  unsigned steps = 300;
  // One of an earlier outcome's sync_sites, which then does nothing.
  const void* removed_sync = nullptr;
};

struct SimOutcome {
  // The first broken promise.
  std::optional<std::string> complaint;
  std::set<const void*> sync_sites;
  // How much happened, so that a test can tell that it tested something.
  unsigned power_cuts = 0;
  unsigned power_cuts_in_flight = 0;
  unsigned snapshots = 0;
  unsigned forks = 0;
  unsigned rollbacks = 0;
  unsigned merges = 0;
  unsigned restarts = 0;
  unsigned mapped_stores = 0;
  unsigned mapped_loads = 0;

  static constexpr std::array kCounts{&SimOutcome::power_cuts,  &SimOutcome::power_cuts_in_flight,
                                      &SimOutcome::snapshots,   &SimOutcome::forks,
                                      &SimOutcome::rollbacks,   &SimOutcome::merges,
                                      &SimOutcome::restarts,    &SimOutcome::mapped_stores,
                                      &SimOutcome::mapped_loads};
};

SimOutcome simulate(const SimOptions& options);

}  // namespace lamella::test
