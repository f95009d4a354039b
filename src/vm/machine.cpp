#include "vm/machine.h"

#include <array>
#include <cerrno>
#include <csignal>

#include "vm/boot_failure.h"

namespace lamella::vm {
namespace {

// Room for a panic and the stack traces and memory report around it.
constexpr std::size_t kTailBytes = std::size_t{64} * 1024;

}  // namespace

void Tail::pump() {
  std::array<char, 4096> chunk{};
  // Bounded, since a guest can write without end.
  for (std::size_t total = 0; source_ && total < kTailBytes;) {
    const ssize_t got = ::read(source_.get(), chunk.data(), chunk.size());
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (got <= 0) {
      source_ = {};
      break;
    }
    text_.append(chunk.data(), static_cast<std::size_t>(got));
    total += static_cast<std::size_t>(got);
  }
  if (text_.size() > 2 * kTailBytes) text_.erase(0, text_.size() - kTailBytes);
}

Machine::Machine(os::Process vmm, os::Fd port, os::Fd console, os::Fd log)
    : vmm_(std::move(vmm)),
      port_(std::move(port)),
      console_(std::move(console)),
      log_(std::move(log)) {}

Machine::~Machine() {
  vmm_.signal(SIGKILL);
  vmm_.wait();
}

std::string Machine::explain_failure(bool booted) {
  std::optional<int> status;
  // A VMM closes its descriptors a moment before it ends.
  if (vmm_.ends_within(std::chrono::seconds{5})) status = vmm_.wait();
  console_.pump();
  log_.pump();
  return vm::explain_failure(console_.text(), log_.text(), status, booted);
}

}  // namespace lamella::vm
