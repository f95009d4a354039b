// Lives on one machine, the crashes that end them, and the checks of what those leave.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "unit/crash/life.h"

namespace lamella::crash {

struct Tally {
  // Each has been recovered by a real host, and checked.
  std::uint64_t power_cuts = 0;
  std::uint64_t kills = 0;
  std::uint64_t failed_calls = 0;
  std::map<std::string, std::uint64_t> commands;
  // Of the kind, place and length of every call that changed a file.
  std::uint64_t digest = 0;
};

// The numbers of events after which a crash tells most: before each sync, and after each answer.
// Whatever a power cut can leave between two of these, it can also leave at the second.
std::vector<std::size_t> crash_points(const History& history, std::size_t from);

// Calls throw Violation.
class Simulation {
 public:
  Simulation(std::uint64_t seed, Tally& tally);

  Machine& machine() { return machine_; }
  Random& random() { return random_; }
  Tally& tally() { return tally_; }

  // Adds a life to the history. `script` must start it.
  void live(History& history, const std::function<void(Life&)>& script);
  // Cuts the power of a copy at each of these points, which rise.
  void check_power_cuts(const History& history, const std::vector<std::size_t>& points);
  Seen check_power_cut(const History& history, std::size_t point, const FileSystem& left);
  // The history goes on from that crash.
  void cut_power(History& history, std::size_t point);
  void kill(History& history, std::size_t point);

 private:
  Seen recover(const FileSystem& files, std::uint64_t boot);

  Machine machine_;
  Random random_;
  Tally& tally_;
};

// Random commands and failures, through lives that each end in a kill or a power cut.
void simulate(std::uint64_t seed, int lives, Tally& tally);

}  // namespace lamella::crash
