#pragma once
#include <poll.h>

#include <cstdint>
#include <string>

#include "os/fd.h"
#include "os/files.h"
#include "os/process.h"

namespace lamella::vm {

enum class Accelerator : std::uint8_t { tcg, kvm };

// What a VMM is asked to boot.
struct MachineSpec {
  os::Path kernel;
  // A borrowed descriptor.
  int initramfs = -1;
  // A vhost-user-blk server. Empty: no disk.
  os::Path disk_socket;
  std::uint64_t memory_bytes = 0;
  unsigned cpus = 1;
  bool network = false;
  Accelerator accelerator = Accelerator::tcg;
};

// Keeps the end of what arrives on a non-blocking descriptor.
class Tail {
 public:
  explicit Tail(os::Fd source) : source_(std::move(source)) {}

  pollfd wanted() const { return {.fd = source_.get(), .events = POLLIN}; }
  void pump();
  const std::string& text() const { return text_; }

 private:
  os::Fd source_;
  std::string text_;
};

// A running VMM, whichever it is. It is killed when this goes, or when the process does.
class Machine {
 public:
  // The descriptors are non-blocking: the port to init, the kernel's console, the VMM's own output.
  Machine(os::Process vmm, os::Fd port, os::Fd console, os::Fd log);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine();

  int port() const { return port_.get(); }
  // Both must be pumped, or the guest stalls.
  Tail& console() { return console_; }
  Tail& log() { return log_; }

  // One line on why the guest has gone or fallen silent.
  std::string explain_failure(bool booted);

 private:
  os::Process vmm_;
  os::Fd port_;
  Tail console_;
  Tail log_;
};

}  // namespace lamella::vm
