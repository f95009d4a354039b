// Runs one command in a guest whose root is a vhost-user-blk disk.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "os/fd.h"
#include "os/files.h"
#include "vm/kernel_package.h"
#include "vm/machine.h"
#include "vm/qemu.h"
#include "vm/session.h"

namespace lamella::vm {

struct RunOptions {
  // Empty: a shell.
  std::vector<std::string> command;
  // "NAME=value", or "NAME" for this process's value.
  std::vector<std::string> variables;
  // Rounded down to whole MiB.
  std::uint64_t memory_bytes = std::uint64_t{1} << 30U;
  unsigned cpus = 1;
  bool network = true;
  // Empty: the default kernel.
  os::Path kernel;
};

// Calls throw Error.
class Runner {
 public:
  // Does all that needs no disk: checks the options, finds QEMU, fetches the kernel, tries KVM.
  Runner(const RunOptions& options, const Notice& notice);

  // Connects the command to this process's standard streams and signals. Returns its exit status,
  // or 128 plus its signal, once the guest has unmounted the disk and QEMU has gone.
  int run(const os::Path& disk_socket) const;

 private:
  GuestCommand command_;
  MachineSpec spec_;
  Qemu qemu_;
  os::Fd initramfs_;
};

// PATH and HOME, then `variables`; the last of one name wins. Throws ErrorCode::invalid.
std::vector<std::string> guest_environment(const std::vector<std::string>& variables);

}  // namespace lamella::vm
