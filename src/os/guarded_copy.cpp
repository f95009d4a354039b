#include "os/guarded_copy.h"

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <mutex>

namespace lamella::os {
namespace {

[[gnu::tls_model("initial-exec")]] thread_local sigjmp_buf* way_out = nullptr;
struct sigaction previous_action{};
std::atomic<bool> guarding_allowed = true;

void on_bus_error(int number, siginfo_t* info, void* context) {
  if (way_out != nullptr) ::siglongjmp(*way_out, 1);
  if ((previous_action.sa_flags & SA_SIGINFO) != 0) {
    previous_action.sa_sigaction(number, info, context);
    return;
  }
  if (previous_action.sa_handler != SIG_DFL && previous_action.sa_handler != SIG_IGN) {
    previous_action.sa_handler(number);
    return;
  }
  ::sigaction(SIGBUS, &previous_action, nullptr);
  ::raise(SIGBUS);
}

}  // namespace

void allow_guarded_copy(bool allowed) noexcept { guarding_allowed = allowed; }

bool guarded_copy_is_allowed() noexcept { return guarding_allowed; }

void prepare_guarded_copy() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    // With SA_NODEFER the jump needs no signal mask, whose saving is a system call.
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    ::sigaction(SIGBUS, nullptr, &previous_action);
    action.sa_flags |= previous_action.sa_flags & (SA_RESTART | SA_ONSTACK);
    ::sigaction(SIGBUS, &action, &previous_action);
  });
}

bool guarded_copy(void* to, const void* from, std::size_t bytes) noexcept {
  return guarded_call([&] { std::memcpy(to, from, bytes); });
}

bool guarded_call(void (*work)(void*), void* argument) noexcept {
  sigjmp_buf here;
  if (sigsetjmp(here, 0) != 0) {
    way_out = nullptr;
    return false;
  }
  way_out = &here;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  work(argument);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  way_out = nullptr;
  return true;
}

}  // namespace lamella::os
