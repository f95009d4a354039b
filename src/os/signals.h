#pragma once
#include <sys/signalfd.h>

#include <csignal>

#include "os/error.h"
#include "os/fd.h"

namespace lamella::os {

// For a server, before it starts threads: the descriptor becomes readable on SIGTERM or SIGINT, and
// a closed pipe or an oversized file gives an errno instead of a signal.
inline Fd catch_termination() {
  ::signal(SIGPIPE, SIG_IGN);
  ::signal(SIGXFSZ, SIG_IGN);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGTERM);
  ::sigaddset(&signals, SIGINT);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  Fd fd{::signalfd(-1, &signals, SFD_CLOEXEC)};
  if (!fd) fail_errno("cannot catch signals");
  return fd;
}

}  // namespace lamella::os
