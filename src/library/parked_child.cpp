// The child is a copy of one thread of a program whose other threads may have held any lock. So it
// makes bare system calls and nothing else; not even the C library's wrappers, which the host may
// have replaced. It never touches the regions itself: the kernel reads them for send(), and reports
// a page that it cannot have as an error instead of a signal.
#include "library/parked_child.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>

#include "library/blocked_signals.h"
#include "library/regions.h"
#include "os/error.h"
#include "os/socket.h"

namespace lamella::library {
namespace {

class ChildLife {
 public:
  ChildLife(os::Buffers regions, int requests, int parent) noexcept
      : regions_(regions), requests_(requests), parent_(parent) {}

  [[noreturn]] void live() const noexcept {
    close_other_descriptors();
    ::syscall(SYS_chdir, "/");
    ::syscall(SYS_prctl, PR_SET_NAME, "lamella-parked", 0L, 0L, 0L);
    volunteer_for_oom_killer();
    for (;;) {
      const int reader = next_reader();
      for (const iovec& region : regions_) {
        if (!send_region(reader, region)) break;
      }
      // The parent may have forked while it had this end, so closing ours would not be enough.
      ::syscall(SYS_shutdown, reader, SHUT_RDWR);
      ::syscall(SYS_close, reader);
    }
  }

 private:
  [[noreturn]] static void end() noexcept {
    for (;;) ::syscall(SYS_exit_group, 0);
  }

  void close_other_descriptors() const noexcept {
    const auto close_between = [](long first, long last) {
      if (first <= last && ::syscall(SYS_close_range, first, last, 0) != 0) end();
    };
    const long low = std::min(requests_, parent_);
    const long high = std::max(requests_, parent_);
    close_between(0, low - 1);
    close_between(low + 1, high - 1);
    close_between(high + 1, ~0U);
  }

  // If the copied pages use up the host's memory, losing the export beats losing the guest.
  static void volunteer_for_oom_killer() noexcept {
    const long file = ::syscall(SYS_openat, AT_FDCWD, "/proc/self/oom_score_adj", O_WRONLY);
    if (file < 0) return;
    ::syscall(SYS_write, file, "1000", 4L);
    ::syscall(SYS_close, file);
  }

  // PR_SET_PDEATHSIG would fire with the forking thread. The pidfd stands for the process, and the
  // socket hangs up on an exec.
  void await(int socket, short events) const noexcept {
    std::array watched{pollfd{.fd = socket, .events = events},
                       pollfd{.fd = parent_, .events = POLLIN}, pollfd{.fd = requests_}};
    while (::syscall(SYS_ppoll, watched.data(), watched.size(), nullptr, nullptr, 0L) < 0) {
      if (errno != EINTR) end();
    }
    if (watched[1].revents != 0 || watched[2].revents != 0) end();
  }

  int next_reader() const noexcept {
    await(requests_, POLLIN);
    alignas(cmsghdr) std::array<int, CMSG_SPACE(sizeof(int)) / sizeof(int)> control{};
    char byte = 0;
    iovec part{&byte, 1};
    msghdr message{.msg_iov = &part,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = sizeof control};
    if (::syscall(SYS_recvmsg, requests_, &message, 0) <= 0 || message.msg_controllen == 0) end();
    return control[CMSG_LEN(0) / sizeof(int)];
  }

  bool send_region(int reader, const iovec& region) const noexcept {
    for (std::size_t done = 0; done < region.iov_len;) {
      await(reader, POLLOUT);
      const long sent = ::syscall(SYS_sendto, reader, static_cast<char*>(region.iov_base) + done,
                                  region.iov_len - done, MSG_DONTWAIT | MSG_NOSIGNAL, nullptr, 0L);
      if (sent < 0 && errno != EAGAIN) return false;
      done += static_cast<std::size_t>(std::max(sent, 0L));
    }
    return true;
  }

  os::Buffers regions_;
  int requests_;
  int parent_;
};

}  // namespace

ParkedChild::ParkedChild(os::Buffers regions) : regions_(regions.begin(), regions.end()) {
  require_private(regions_);
  // A fork clears that flag, so it cannot be seen later. Looking lengthens the pause.
  if (holds_userfaultfd()) require_inherited(regions_);
  auto [ours, theirs] = os::connected_pair(SOCK_SEQPACKET);
  const os::Fd parent{static_cast<int>(::syscall(SYS_pidfd_open, ::getpid(), 0))};
  if (!parent) fail_errno("cannot watch this process");
  const ChildLife life{regions_, theirs.get(), parent.get()};

  // Unlike fork(), this runs no pthread_atfork handlers. With no signal for the child's end, the
  // host gets no SIGCHLD, and its wait() does not see the child.
  const BlockedSignals blocked;
  int handle = -1;
  const long pid = ::syscall(SYS_clone, long{CLONE_PIDFD}, nullptr, &handle, nullptr, nullptr);
  if (pid == 0) life.live();
  if (pid < 0 && errno == ENOMEM) {
    fail(ErrorCode::failed,
         "there is too little memory to fork; free some, or see vm.overcommit_memory");
  }
  if (pid < 0) fail_errno("cannot fork");
  pid_ = static_cast<pid_t>(pid);
  process_ = os::Fd{handle};
  requests_ = std::move(ours);
}

ParkedChild::~ParkedChild() {
  ::syscall(SYS_pidfd_send_signal, process_.get(), SIGKILL, nullptr, 0);
  siginfo_t ignored{};
  TEMP_FAILURE_RETRY(::waitid(P_PIDFD, process_.get(), &ignored, WEXITED | __WALL));
}

std::uint64_t ParkedChild::size() const noexcept {
  std::uint64_t bytes = 0;
  for (const iovec& region : regions_) bytes += region.iov_len;
  return bytes;
}

os::Fd ParkedChild::read() const {
  require_inherited(regions_);
  require_inherited(regions_, pid_);  // Its flags are still those of the fork.
  auto [ours, theirs] = os::connected_pair(SOCK_STREAM);
  if (os::send_with_fds(requests_.get(), std::array{std::byte{}}, std::array{theirs.get()}) < 0) {
    if (errno != EPIPE && errno != ECONNRESET) fail_errno("cannot reach the parked child");
    fail(ErrorCode::failed,
         "the parked child has ended, perhaps for lack of memory; freeze the memory again");
  }
  return std::move(ours);
}

}  // namespace lamella::library
