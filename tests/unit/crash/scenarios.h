// Each operation in a setting where it has work to do, with a failure or a kill at every step.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "unit/crash/simulation.h"

namespace lamella::crash {

using Script = std::vector<std::string>;

struct Scenario {
  std::string name;
  // In an earlier boot. Empty for a machine that has never run Lamella.
  Script past;
  Script before;
  // Empty for the daemon's start, which then follows a kill after `before`.
  std::string command;
  // What would bring out any harm.
  Script after;
  bool store_has_hard_links = true;
};

const std::vector<Scenario>& scenarios();

// Is given a history, and the number of its events before those that are new.
using Visit = std::function<void(const History&, std::size_t from)>;

// Calls throw Violation.
class ScenarioRun {
 public:
  ScenarioRun(Simulation& simulation, const Scenario& scenario);

  void undisturbed(const Visit& visit);
  // Fails the command's call with the number `first`, then the one `stride` later, and so on.
  void fail_each_call(std::uint64_t first, std::uint64_t stride, int cause, const Visit& visit);
  // The next daemon then finishes the command.
  void kill_before_each_sync(std::uint64_t first, std::uint64_t stride, const Visit& visit);

 private:
  // Returns whether the fault came about.
  bool run(History& history, std::optional<Fault> fault);

  Simulation& simulation_;
  const Scenario& scenario_;
  History beginning_;
  // The marks of the last run at which the command began and ended.
  std::size_t first_mark_ = 0;
  std::size_t last_mark_ = 0;
};

}  // namespace lamella::crash
