// One daemon's life, from its start to its end, and the history that such lives make.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "unit/crash/machine.h"
#include "unit/crash/promises.h"
#include "unit/crash/system.h"

namespace lamella::crash {

// All since the last power cut. It may span kills, which leave the page cache as it is.
struct History {
  struct Mark {
    Promises promises;
    std::string text;
    // A command or a request has just returned.
    bool is_end = false;
  };

  FileSystem first = first_files();
  std::uint64_t boot = 0;
  std::vector<Event> events;
  // Those that the events refer to, after one for the beginning.
  std::vector<Mark> marks{1};
  // What the next daemon will find: one of the last mark's outcomes.
  std::size_t outcome = 0;

  FileSystem files_after(std::size_t count) const;
  const Mark& mark_after(std::size_t count) const;
  // How many events there are up to and with that mark.
  std::size_t point_of_mark(std::size_t mark) const;
  // The commands before that point.
  std::string story(std::size_t count) const;
};

// Calls throw Violation.
class Life {
 public:
  // Boots the machine from the history, to which it adds when it ends.
  Life(Machine& machine, History& history);
  Life(const Life&) = delete;
  Life& operator=(const Life&) = delete;
  ~Life();

  // These return whether the fault came about. They then check that nothing is lost, and retry.
  bool start(std::optional<Fault> fault = {});
  bool perform(const std::string& command, std::optional<Fault> fault = {});
  // For the command in which the last daemon was killed.
  void finish(const std::string& command);
  void stop();

  // For commands. These throw Error.
  System& system() { return *system_; }
  Machine& machine() { return machine_; }
  const Promises& promises() const { return promises_; }
  void write(const std::string& disk, std::size_t first, const Sectors& sectors,
             block::Operation operation = block::Operation::write, bool write_through = false);
  void flush(const std::string& disk);

 private:
  struct Attempt {
    bool failed = false;
    std::optional<std::string> failed_call;
  };

  Attempt attempt(const std::function<void()>& action, std::optional<Fault> fault);
  // Returns the outcome that came about.
  std::size_t take_stock(const std::string& failed_call);
  void keep_only(std::size_t outcome);
  void mark(std::string text, bool is_end);

  Machine& machine_;
  History& history_;
  Promises promises_;
  std::size_t inherited_outcome_;
  std::optional<System> system_;
};

}  // namespace lamella::crash
