#include "unit/crash/life.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "unit/crash/commands.h"

namespace lamella::crash {
namespace {

void require_clear(const std::exception& error) {
  const std::string_view text = error.what();
  if (dynamic_cast<const Error*>(&error) == nullptr || text.find("; ") == std::string::npos ||
      text.find('\n') != std::string::npos) {
    throw Violation{fmt::format("\"{}\" is not one line with a cause and a next step", text)};
  }
}

// A host starts to remove leftover layers before System can ask it whether that has finished.
void await_other_threads() {
  const auto is_busy = [](const os::Path& thread) {
    std::ifstream status{thread / "status"};
    std::string line;
    while (std::getline(status, line) && !line.starts_with("State:")) continue;
    return thread.filename() != std::to_string(::gettid()) && line.starts_with("State:") &&
           !line.ends_with("(sleeping)");
  };
  for (const auto& thread : std::filesystem::directory_iterator{"/proc/self/task"}) {
    while (is_busy(thread.path())) std::this_thread::yield();
  }
}

// For what has no reason to fail.
template <typename Action>
auto surely(std::string_view what, Action action) try {
  return action();
} catch (const Error& error) {
  throw Violation{fmt::format("{} failed: {}", what, error.what())};
}

}  // namespace

FileSystem History::files_after(std::size_t count) const {
  FileSystem files = first;
  for (const Event& event : std::span{events}.first(count)) files.apply(event);
  return files;
}

const History::Mark& History::mark_after(std::size_t count) const {
  while (count > 0 && events[count - 1].kind != Event::Kind::mark) --count;
  return marks[count > 0 ? events[count - 1].number : 0];
}

std::size_t History::point_of_mark(std::size_t mark) const {
  const auto found = std::ranges::find_if(events, [&](const Event& event) {
    return event.kind == Event::Kind::mark && event.number == mark;
  });
  return found - events.begin() + 1;
}

std::string History::story(std::size_t count) const {
  std::string text;
  for (const Event& event : std::span{events}.first(count)) {
    if (event.kind != Event::Kind::mark || marks[event.number].text.empty()) continue;
    text += "\n  " + marks[event.number].text;
  }
  return text;
}

Life::Life(Machine& machine, History& history)
    : machine_(machine),
      history_(history),
      promises_(history.mark_after(history.events.size()).promises),
      inherited_outcome_(std::exchange(history.outcome, 0)) {
  machine_.switch_on(history.files_after(history.events.size()), history.boot);
}

Life::~Life() {
  system_.reset();
  std::ranges::move(machine_.switch_off(), std::back_inserter(history_.events));
}

void Life::mark(std::string text, bool is_end) {
  history_.marks.push_back({promises_, std::move(text), is_end});
  machine_.mark(history_.marks.size() - 1);
}

Life::Attempt Life::attempt(const std::function<void()>& action, std::optional<Fault> fault) {
  machine_.arm(fault);
  try {
    action();
    return {false, machine_.disarm()};
  } catch (const Violation&) {
    machine_.disarm();
    throw;
  } catch (const std::exception& error) {
    const auto failed_call = machine_.disarm();
    if (!failed_call) throw Violation{fmt::format("it failed for no reason: {}", error.what())};
    require_clear(error);
    return {true, failed_call};
  }
}

std::size_t Life::take_stock(const std::string& failed_call) {
  mark(fmt::format("(a call to {} has failed)", failed_call), false);
  const Loss loss = failed_call == "sync" ? Loss::unflushed : Loss::nothing;
  const Seen seen = surely("reading after a failure", [&] {
    system_->mend(loss);
    return system_->observe_root();
  });
  const std::size_t outcome = promises_.fit(seen, loss);
  promises_.learn(outcome, seen);
  keep_only(outcome);
  return outcome;
}

void Life::keep_only(std::size_t outcome) { promises_.outcomes = {promises_.outcomes[outcome]}; }

// Once a daemon runs, what it shows must stay, even if the last one died before it had synced that.
bool Life::start(std::optional<Fault> fault) {
  mark("start", false);
  const auto open = [this] {
    machine_.settle = await_other_threads;
    system_.emplace(machine_);
  };
  const Attempt first = attempt(open, fault);
  if (first.failed) attempt(open, std::nullopt);
  if (first.failed_call) {
    inherited_outcome_ = take_stock(*first.failed_call);
  } else {
    keep_only(inherited_outcome_);
  }
  mark({}, true);
  return first.failed_call.has_value();
}

bool Life::perform(const std::string& command, std::optional<Fault> fault) {
  const Command parsed{command};
  const auto copy = parsed.promise(promises_);
  mark(command, false);
  const Attempt first = attempt([&] { parsed.run(*this); }, fault);
  if (!first.failed) {
    keep_only(promises_.outcomes.size() - 1);
    if (copy) promises_.copies[*copy] = {promises_.copies[*copy].back()};
  }
  const bool happened = first.failed_call && take_stock(*first.failed_call) > 0;
  mark({}, true);
  if (first.failed && parsed.needs_retry(*this, happened)) perform(command);
  return first.failed_call.has_value();
}

void Life::finish(const std::string& command) {
  if (Command{command}.needs_retry(*this, inherited_outcome_ > 0)) perform(command);
}

void Life::stop() {
  mark("stop", false);
  system_.reset();
  mark({}, true);
}

void Life::write(const std::string& disk, std::size_t first, const Sectors& sectors,
                 block::Operation operation, bool write_through) {
  Guest& guest = system_->guest(disk);
  for (Outcome& outcome : promises_.outcomes) {
    Expected& expected = outcome.volumes.at(disk);
    for (std::size_t i = first; i < first + sectors.size(); ++i) {
      const std::uint32_t old = std::exchange(expected.sectors.at(i), sectors[i - first]);
      expected.unfinished.emplace(i, old);
      expected.unflushed.emplace(i, old);
    }
  }
  mark({}, false);
  auto bytes = bytes_of(sectors);
  guest.run(operation, first * kSectorBytes, bytes, write_through);
  for (Outcome& outcome : promises_.outcomes) {
    Expected& expected = outcome.volumes.at(disk);
    expected.unfinished.clear();
    std::erase_if(expected.unflushed, [&](const auto& sector) {
      return write_through && sector.first >= first && sector.first < first + sectors.size();
    });
  }
}

void Life::flush(const std::string& disk) {
  system_->guest(disk).run(block::Operation::flush, 0, {});
  for (Outcome& outcome : promises_.outcomes) outcome.volumes.at(disk).unflushed.clear();
  mark({}, promises_.outcomes.size() > 1);
}

}  // namespace lamella::crash
