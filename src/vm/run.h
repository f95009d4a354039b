// Runs one command in a guest whose root is a vhost-user-blk disk.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "os/files.h"
#include "vm/kernel_package.h"

namespace lamella::vm {

struct RunOptions {
  // Empty: a shell.
  std::vector<std::string> command;
  // "NAME=value", or "NAME" for this process's value.
  std::vector<std::string> variables;
  // USER[:GROUP], by name or number. Empty: root.
  std::string user;
  // Made if it is missing. Empty: the root directory.
  std::string directory;
  // Rounded down to whole MiB.
  std::uint64_t memory_bytes = std::uint64_t{1} << 30U;
  unsigned cpus = 1;
  bool network = true;
  // Without it, the default kernel.
  std::optional<os::Path> kernel;
};

// Refuses, with ErrorCode::invalid, what no host could run. Touches nothing.
void check_options(const RunOptions& options);

// Connects the command to this process's standard streams and signals. Returns its exit status, or
// 128 plus its signal, once the guest has unmounted the disk and the VMM has gone. Throws Error.
int run_guest(const RunOptions& options, const os::Path& disk_socket, const Notice& notice);

// PATH and HOME, then `variables`; the last of one name wins. Throws ErrorCode::invalid.
std::vector<std::string> guest_environment(const std::vector<std::string>& variables);

}  // namespace lamella::vm
