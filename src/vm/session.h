// The host's side of vm/protocol.h. Nothing that the guest sends is trusted.
#pragma once
#include <unistd.h>

#include <string>
#include <vector>

#include "os/files.h"
#include "vm/machine.h"

namespace lamella::vm {

struct GuestCommand {
  // Empty: a shell.
  std::vector<std::string> arguments;
  // All of it, as "NAME=value".
  std::vector<std::string> environment;
  // As in RunOptions. With a user, the guest adds HOME unless the environment has it.
  std::string user;
  std::string directory;
  bool network = false;
  // Borrowed descriptors.
  int input = STDIN_FILENO;
  int output = STDOUT_FILENO;
  int error = STDERR_FILENO;
};

// Whether the command will get a terminal.
bool is_interactive(const GuestCommand& command);

// Runs the command in a machine that is booting, and returns its status once the guest has
// unmounted its disk. Gives up if the disk's socket disappears. Throws Error.
int run_session(Machine& machine, const GuestCommand& command, const os::Path& disk_socket);

}  // namespace lamella::vm
