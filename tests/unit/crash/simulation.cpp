#include "unit/crash/simulation.h"

#include <spdlog/spdlog.h>
#include <sqlite3.h>

#include <future>

#include "os/on_exit.h"
#include "unit/crash/commands.h"
#include "unit/crash/random_commands.h"

namespace lamella::crash {
namespace {

constexpr int kCommandsInLife = 12;

[[noreturn]] void blame(const std::exception& error, std::string_view when, const History& history,
                        std::size_t point) {
  throw Violation{fmt::format("{} {}, at event {} of boot {}, after:{}", error.what(), when, point,
                              history.boot, history.story(point))};
}

// For a host whose files are about to be thrown away.
int skip_last_checkpoint(sqlite3* database, char**, const void*) {
  return sqlite3_db_config(database, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
}

void live_at_random(Life& life, Random& random, Tally& tally) {
  const auto now_and_then = [&](bool may_be_full) -> std::optional<Fault> {
    if (random() % 8 != 0) return std::nullopt;
    const std::uint64_t after = random() % (std::uint64_t{2} << random() % 8);
    return Fault{after, may_be_full && random() % 2 == 0 ? ENOSPC : EIO};
  };
  tally.failed_calls += life.start(now_and_then(true)) ? 1 : 0;
  for (int i = 0; i < kCommandsInLife; ++i) {
    const std::string command = random_command(life.promises(), random);
    ++tally.commands[command.substr(0, command.find(' '))];
    tally.failed_calls +=
        life.perform(command, now_and_then(!Command{command}.is_guests())) ? 1 : 0;
  }
}

// A kill between a failed sync and the answer to it would be a second fault at the same moment.
bool follows_failed_sync(const History& history, std::size_t point) {
  while (point-- > 0) {
    const Event& event = history.events[point];
    if (event.kind == Event::Kind::failed_sync) return true;
    if (event.kind == Event::Kind::mark && history.marks[event.number].is_end) break;
  }
  return false;
}

void simulate_here(std::uint64_t seed, int lives, Tally& tally) {
  Simulation simulation{seed, tally};
  Random& random = simulation.random();
  History history;
  for (int i = 0; i < lives; ++i) {
    const std::size_t began = history.events.size();
    simulation.live(history, [&](Life& life) { live_at_random(life, random, tally); });
    const auto points = crash_points(history, began);
    simulation.check_power_cuts(history, points);
    // Mostly late, so that the root gets somewhere.
    const std::size_t first = random() % points.size();
    const std::size_t point = points[std::max(first, random() % points.size())];
    if (random() % 2 == 0 && !follows_failed_sync(history, point)) {
      simulation.kill(history, point);
    } else {
      simulation.cut_power(history, point);
    }
  }
}

}  // namespace

std::vector<std::size_t> crash_points(const History& history, std::size_t from) {
  std::vector<std::size_t> points;
  FileSystem files = history.files_after(from);
  for (std::size_t i = from; i < history.events.size(); ++i) {
    const Event& event = history.events[i];
    if (event.kind == Event::Kind::sync && !files.node(event.node).is_clean()) points.push_back(i);
    if (event.kind == Event::Kind::mark && history.marks[event.number].is_end) {
      points.push_back(i + 1);
    }
    files.apply(event);
  }
  return points;
}

Simulation::Simulation(std::uint64_t seed, Tally& tally)
    : machine_(seed), random_(~seed), tally_(tally) {
  spdlog::set_level(spdlog::level::off);
  sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);  // Saves a lock for each allocation.
}

void Simulation::live(History& history, const std::function<void(Life&)>& script) try {
  const std::size_t began = history.events.size();
  {
    Life life{machine_, history};
    script(life);
    life.stop();
  }
  if (const auto drift = machine_.find_drift()) {
    throw Violation{"a call that libc.cpp lacks has changed " + *drift};
  }
  for (const Event& event : std::span{history.events}.subspan(began)) {
    for (const std::uint64_t part :
         {static_cast<std::uint64_t>(event.kind), std::uint64_t{event.node}, event.number}) {
      tally_.digest = (tally_.digest + part) * 0x9e3779b97f4a7c15;
    }
  }
} catch (const std::exception& error) {
  blame(error, "on a running host", history, history.events.size());
}

Seen Simulation::recover(const FileSystem& files, std::uint64_t boot) {
  machine_.switch_on(files, boot);
  const auto extension = reinterpret_cast<void (*)()>(&skip_last_checkpoint);
  sqlite3_auto_extension(extension);
  const OnExit off{[&] {
    sqlite3_cancel_auto_extension(extension);
    machine_.switch_off();
  }};
  System system{machine_};
  Seen seen = system.observe_root();
  system.observe_copies(seen);
  system.check_health();
  return seen;
}

Seen Simulation::check_power_cut(const History& history, std::size_t point,
                                 const FileSystem& left) try {
  Seen seen = recover(left, history.boot + 1);
  const Promises& promises = history.mark_after(point).promises;
  promises.fit(seen, Loss::unflushed);
  promises.check_copies(seen);
  ++tally_.power_cuts;
  return seen;
} catch (const std::exception& error) {
  blame(error, "after a power cut", history, point);
}

void Simulation::check_power_cuts(const History& history, const std::vector<std::size_t>& points) {
  FileSystem files = history.first;
  std::size_t applied = 0;
  for (const std::size_t point : points) {
    while (applied < point) files.apply(history.events[applied++]);
    check_power_cut(history, point, files.after_power_cut(random_));
  }
}

void Simulation::cut_power(History& history, std::size_t point) {
  FileSystem left = history.files_after(point).after_power_cut(random_);
  const Seen seen = check_power_cut(history, point, left);
  history = {
      .first = std::move(left), .boot = history.boot + 1, .marks = {{promises_to_keep(seen)}}};
}

void Simulation::kill(History& history, std::size_t point) try {
  history.events.resize(point);
  const Seen seen = recover(history.files_after(point), history.boot);
  Promises promises = history.mark_after(point).promises;
  history.outcome = promises.fit(seen, Loss::nothing);
  promises.check_copies(seen);
  promises.learn(history.outcome, seen);
  history.events.push_back({.number = history.marks.size()});
  history.marks.push_back({std::move(promises), "(killed)"});
  ++tally_.kills;
} catch (const std::exception& error) {
  blame(error, "after a kill", history, point);
}

// On a new thread, since the product seeds a generator once for each.
void simulate(std::uint64_t seed, int lives, Tally& tally) {
  std::async(std::launch::async, simulate_here, seed, lives, std::ref(tally)).get();
}

}  // namespace lamella::crash
