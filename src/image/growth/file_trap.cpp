#include "image/growth/file_trap.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <semaphore>
#include <thread>

#include "os/error.h"
#include "os/on_exit.h"

namespace lamella::image {
namespace {

// Each takes the descriptor first.
constexpr std::array kTrapped{SYS_read,      SYS_write,   SYS_pread64, SYS_pwrite64,
                              SYS_fallocate, SYS_fsync,   SYS_readv,   SYS_writev,
                              SYS_preadv,    SYS_pwritev, SYS_preadv2, SYS_pwritev2};
constexpr int kPollMilliseconds = 20;

// Covers the calling thread and the processes that it starts. Empty if the host does not allow it.
os::Fd install_trap() {
  std::vector<sock_filter> filter{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const int call : kTrapped) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<std::uint32_t>(call), 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) return {};
  return os::Fd{static_cast<int>(
      ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program))};
}

std::uint64_t position_of(const seccomp_notif& call) {
  const auto info = os::read_file(
      fmt::format("/proc/{}/fdinfo/{}", call.pid, static_cast<int>(call.data.args[0])));
  return std::stoull(info.substr(std::string_view{"pos:"}.size()));
}

class Trap {
 public:
  explicit Trap(ScratchCopy& copy) : copy_(copy) {
    if (::fstat(copy.fd(), &scratch_) != 0) fail_errno("cannot examine a scratch file");
  }

  void serve_one(int listener) {
    seccomp_notif call{};
    if (::ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) return;  // Its caller has died.
    seccomp_notif_resp response{.id = call.id, .error = -EIO};
    const OnExit respond{[&] { ::ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response); }};
    const auto cause = decide(call);
    response.error = -cause.value_or(0);
    response.flags = cause ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE;
  }

 private:
  // An errno or 0 if the call ends here, and none if the kernel is to carry it out.
  std::optional<int> decide(const seccomp_notif& call) {
    const auto& arguments = call.data.args;
    struct stat file{};
    const auto link = fmt::format("/proc/{}/fd/{}", call.pid, static_cast<int>(arguments[0]));
    if (::stat(link.c_str(), &file) != 0) return errno;
    // A superblock can name one of the host's devices as its journal.
    if (S_ISBLK(file.st_mode)) return EPERM;
    if (file.st_dev != scratch_.st_dev || file.st_ino != scratch_.st_ino) return std::nullopt;

    switch (call.data.nr) {
      case SYS_pread64:
      case SYS_pwrite64:
        copy_.load(arguments[3], arguments[2]);
        return std::nullopt;
      case SYS_read:
      case SYS_write:
        copy_.load(position_of(call), arguments[2]);
        return std::nullopt;
      case SYS_fallocate:
        return zero(arguments[1], arguments[2], arguments[3]);
      case SYS_fsync:
        return 0;  // Only what is written back needs to last.
      default:
        copy_.load_everything();
        return std::nullopt;
    }
  }

  // A zeroed range would take space, and a terabyte's inode tables are 16 GiB. A hole takes none.
  int zero(std::uint64_t mode, std::uint64_t at, std::uint64_t bytes) {
    if ((mode & (FALLOC_FL_ZERO_RANGE | FALLOC_FL_PUNCH_HOLE)) == 0) return EOPNOTSUPP;
    copy_.load(at, bytes);
    const int result = ::fallocate(copy_.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                   static_cast<off_t>(at), static_cast<off_t>(bytes));
    return result == 0 ? 0 : errno;
  }

  ScratchCopy& copy_;
  struct stat scratch_{};
};

// A filter is for life, so it goes on a thread that does nothing but run the program.
class TrappedRun {
 public:
  explicit TrappedRun(const os::Command& command)
      : thread_([this, &command] {
          listener_ = install_trap();
          installed_.release();
          if (listener_) run(command);
        }) {
    installed_.acquire();
  }

  // -1 if the host does not allow the filter; the program is then not run. Otherwise it hangs up
  // once both the program and the thread have ended, and must be served until then.
  int listener() const { return listener_.get(); }
  void abandon() { abandoned_ = true; }
  os::HelperResult result() {
    thread_.join();
    if (failure_) std::rethrow_exception(failure_);
    return result_;
  }

 private:
  void run(const os::Command& command) noexcept try {
    result_ = os::run_helper(command, [this] {
      if (abandoned_) fail(ErrorCode::cancelled, "it was interrupted; try again");
    });
  } catch (...) {
    failure_ = std::current_exception();
  }

  os::Fd listener_;
  std::binary_semaphore installed_{0};
  std::atomic<bool> abandoned_ = false;
  os::HelperResult result_;
  std::exception_ptr failure_;
  std::jthread thread_;
};

}  // namespace

os::HelperResult run_on_scratch_copy(os::Command command, ScratchCopy& copy,
                                     const std::function<void()>& meanwhile) {
  Trap trap{copy};
  command.descriptors = {copy.fd()};
  // This marks new inode tables as zeroed, which spares every guest from writing over them.
  command.environment = {"RESIZE2FS_FORCE_ITABLE_INIT=1"};
  TrappedRun run{command};
  if (run.listener() < 0) {
    copy.load_everything();
    command.environment = {"RESIZE2FS_FORCE_LAZY_ITABLE_INIT=1"};
    return os::run_helper(command, meanwhile);
  }

  std::exception_ptr failure;
  for (pollfd event{.fd = run.listener(), .events = POLLIN}; (event.revents & POLLHUP) == 0;) {
    ::poll(&event, 1, kPollMilliseconds);
    try {
      if ((event.revents & POLLIN) != 0) trap.serve_one(run.listener());
      if (!failure) meanwhile();
    } catch (...) {
      if (!failure) failure = std::current_exception();
      run.abandon();
    }
  }
  if (failure) std::rethrow_exception(failure);
  return run.result();
}

}  // namespace lamella::image
