#pragma once
#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "os/fd.h"

namespace lamella::vm::init {

// What the host asks for.
struct Launch {
  // Empty: a shell.
  std::vector<std::string> arguments;
  std::vector<std::string> environment;
  // Either may be empty.
  std::string user;
  std::string directory;
  std::uint32_t flags = 0;
  std::uint32_t window = 0;
};

// The user's command, in a session of its own.
struct Child {
  pid_t pid = -1;
  // Init's ends of the streams, non-blocking. `error` is empty if errors go to the terminal.
  os::Fd input;
  os::Fd output;
  os::Fd error;
};

// A command that cannot be started says why on its own stderr, and exits with 126 or 127.
Child start_child(const Launch& launch);
// Does nothing unless the descriptor is a terminal.
void set_window(int terminal, std::uint32_t window);
void signal_group(pid_t leader, int number);
// Reaps every dead child and orphan. Returns the status of `pid` if it was among them.
std::optional<int> reap(pid_t pid);
// Kills every other process, and waits a while for them to go.
void kill_leftovers();

}  // namespace lamella::vm::init
