#include "vm/init/child.h"

#include <fcntl.h>
#include <grp.h>
#include <pty.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>

#include "vm/init/account.h"
#include "vm/init/system.h"
#include "vm/protocol.h"

namespace lamella::vm::init {
namespace {

constexpr int kNotExecutable = 126;
constexpr int kNotFound = 127;
constexpr int kSignalled = 128;

using Streams = std::array<os::Fd, 3>;

os::Fd duplicate(const os::Fd& fd) { return os::Fd{must(::dup(fd.get()), "copy a descriptor")}; }

void open_pipe(os::Fd& reader, os::Fd& writer) {
  std::array<int, 2> ends{};
  must(::pipe(ends.data()), "make a pipe");
  reader = os::Fd{ends[0]};
  writer = os::Fd{ends[1]};
}

// Returns the command's ends.
Streams open_streams(const Launch& launch, Child& child) {
  Streams theirs;
  if ((launch.flags & kStartTerminal) != 0) {
    int master = -1;
    int slave = -1;
    must(::openpty(&master, &slave, nullptr, nullptr, nullptr), "open a terminal");
    child.input = os::Fd{master};
    theirs[0] = os::Fd{slave};
    child.output = duplicate(child.input);
    theirs[1] = duplicate(theirs[0]);
    set_window(master, launch.window);
  } else {
    open_pipe(theirs[0], child.input);
    open_pipe(child.output, theirs[1]);
  }
  if ((launch.flags & kStartErrorsOnTerminal) != 0) {
    theirs[2] = duplicate(theirs[1]);
  } else {
    open_pipe(child.error, theirs[2]);
  }
  for (const os::Fd* ours : {&child.input, &child.output, &child.error}) {
    if (*ours) ::fcntl(ours->get(), F_SETFL, O_NONBLOCK);
  }
  return theirs;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Init stays in the root, or it would keep the directory's mount busy.
os::Fd open_directory(const std::string& spelled) {
  const auto path = std::filesystem::path{"/"} / spelled;
  std::error_code ignored;
  create_directories(path, ignored);
  return os::Fd{must(::open(path.c_str(), O_PATH | O_DIRECTORY), "enter ", path.c_str())};
}

bool assume(const Account& account, std::vector<std::string>& environment) {
  if (std::ranges::none_of(environment, [](auto& one) { return one.starts_with("HOME="); })) {
    environment.push_back("HOME=" + account.home);
  }
  // So that it can open /dev/stdout and the like.
  for (int fd = 0; fd < 3; ++fd) {
    if (::fchown(fd, account.uid, account.gid) != 0) return false;
  }
  return ::setgroups(account.groups.size(), account.groups.data()) == 0 &&
         ::setgid(account.gid) == 0 && ::setuid(account.uid) == 0;
}

[[noreturn]] void become(Launch launch, const Streams& streams, const os::Fd& directory,
                         const std::optional<Account>& account) {
  ::setsid();
  for (int fd = 0; fd < 3; ++fd) ::dup2(streams[fd].get(), fd);
  const bool entered = ::fchdir(directory.get()) == 0;
  ::closefrom(3);
  if ((launch.flags & kStartTerminal) != 0) ::ioctl(STDIN_FILENO, TIOCSCTTY, 0);
  ::setpriority(PRIO_PROCESS, 0, 0);
  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);

  if (!entered || (account && !assume(*account, launch.environment))) {
    ::dprintf(STDERR_FILENO, "lamella: cannot take on the command's user and directory: %s\n",
              std::strerror(errno));
    ::_exit(kNotExecutable);
  }
  if (launch.arguments.empty()) {
    launch.arguments = {::access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "/bin/sh"};
  }
  const std::vector<char*> arguments = pointers_to(launch.arguments);
  std::vector<char*> environment = pointers_to(launch.environment);
  environ = environment.data();  // So that the search uses the command's PATH.
  ::execvp(arguments[0], arguments.data());
  const int cause = errno;
  ::dprintf(STDERR_FILENO, "lamella: cannot run %s in the guest: %s\n", arguments[0],
            std::strerror(cause));
  ::_exit(cause == ENOENT || cause == ENOTDIR ? kNotFound : kNotExecutable);
}

}  // namespace

Child start_child(const Launch& launch) {
  std::optional<Account> account;
  if (!launch.user.empty()) account = find_account(launch.user);
  const os::Fd directory = open_directory(launch.directory);
  Child child;
  const Streams theirs = open_streams(launch, child);
  child.pid = must(::fork(), "start a process");
  if (child.pid == 0) become(launch, theirs, directory, account);
  return child;
}

void set_window(int terminal, std::uint32_t window) {
  const winsize size{.ws_row = static_cast<std::uint16_t>(window >> 16U),
                     .ws_col = static_cast<std::uint16_t>(window)};
  ::ioctl(terminal, TIOCSWINSZ, &size);
}

void signal_group(pid_t leader, int number) {
  // The group does not exist until the child has run its first steps.
  if (::kill(-leader, number) != 0) ::kill(leader, number);
}

std::optional<int> reap(pid_t pid) {
  std::optional<int> result;
  int status = 0;
  for (pid_t dead = 0; (dead = ::waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
    if (dead != pid) continue;
    result = WIFEXITED(status) ? WEXITSTATUS(status) : kSignalled + WTERMSIG(status);
  }
  return result;
}

void kill_leftovers() {
  ::kill(-1, SIGKILL);
  // One that is stuck in the kernel must not keep the disk from being synced.
  for (int waits = 0; waits < 5000;) {
    const pid_t dead = ::waitpid(-1, nullptr, WNOHANG | __WALL);
    if (dead < 0) return;
    if (dead > 0) continue;
    ::usleep(2000);
    ++waits;
  }
}

}  // namespace lamella::vm::init
