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

void on_bus_error(int number, siginfo_t* info, void* context) {
  if (way_out != nullptr) ::siglongjmp(*way_out, 1);
  if ((previous_action.sa_flags & SA_SIGINFO) != 0) {
    previous_action.sa_sigaction(number, info, context);
    return;
  }
  ::sigaction(SIGBUS, &previous_action, nullptr);
  ::raise(SIGBUS);
}

}  // namespace

void prepare_guarded_copy() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    // With SA_NODEFER the jump needs no signal mask, whose saving is a system call.
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    ::sigaction(SIGBUS, &action, &previous_action);
  });
}

bool guarded_copy(void* to, const void* from, std::size_t bytes) noexcept {
  sigjmp_buf here;
  if (sigsetjmp(here, 0) != 0) {
    way_out = nullptr;
    return false;
  }
  way_out = &here;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::memcpy(to, from, bytes);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  way_out = nullptr;
  return true;
}

}  // namespace lamella::os
