#pragma once
#include <csignal>
#include <initializer_list>

namespace lamella::library {

// Blocks the calling thread's signals for a while. A thread or a child that starts meanwhile keeps
// them blocked, so it neither runs the host's handlers nor takes a signal that is meant for it.
class BlockedSignals {
 public:
  BlockedSignals() noexcept {
    sigset_t blocked;
    ::sigfillset(&blocked);
    // A fault with its signal blocked would end the process without a word.
    for (const int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS}) ::sigdelset(&blocked, fault);
    ::pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace lamella::library
