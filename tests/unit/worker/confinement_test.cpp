#include "worker/confinement.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "os/files.h"
#include "os/mapping.h"

namespace lamella::worker {
namespace {

// In a child, since there is no way back.
template <typename Check>
void expect_when_confined(Check check) {
  const auto run = [&] {
    confine(Transport::nbd);
    std::_Exit(check() ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

template <typename Call>
void expect_denied(Call call) {
  expect_when_confined([&] { return call() < 0 && errno == EPERM; });
}

TEST(WorkerConfinement, DeniesPaths) {
  const os::TemporaryDirectory directory;
  const os::Path path = directory.path() / "other";
  os::open_file(path, O_WRONLY | O_CREAT);
  const os::Fd parent = os::open_file(directory.path(), O_RDONLY);
  expect_denied([&] { return ::open(path.c_str(), O_RDONLY); });
  expect_denied([&] { return ::openat(parent.get(), "other", O_RDONLY); });
  expect_denied([&] { return ::unlink(path.c_str()); });
  expect_denied([&] { return ::truncate(path.c_str(), 0); });
  expect_denied([&] { return ::chmod(path.c_str(), 0777); });
}

TEST(WorkerConfinement, DeniesSocketsThatCouldReachAnAddress) {
  std::array<int, 2> ends{};
  expect_denied([] { return ::socket(AF_UNIX, SOCK_STREAM, 0); });
  expect_denied([&] { return ::socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends.data()); });
}

TEST(WorkerConfinement, DeniesOtherProcessesAndNewCode) {
  const pid_t test = ::getpid();
  expect_denied([&] { return ::kill(test, 0); });
  expect_denied([&] { return ::tgkill(test, test, 0); });
  expect_denied([&] { return ::fcntl(STDERR_FILENO, F_SETOWN, test); });
  expect_denied([] { return ::fork(); });
  expect_denied([] { return ::setpgid(0, 0); });
  expect_denied([] { return ::setsid(); });
  expect_denied([] { return ::execl("/bin/false", "false", nullptr); });
  expect_when_confined([] {
    return ::mmap(nullptr, 4096, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED;
  });
}

TEST(WorkerConfinement, LeavesItsOwnDescriptorsAndThreads) {
  const os::Fd file = os::make_memory_file("own", 0);
  expect_when_confined([&] {
    struct stat info{};
    std::jthread{[&] { os::write_all(file.get(), "own"); }}.join();
    return ::fstat(file.get(), &info) == 0 && info.st_size == 3;
  });
}

}  // namespace
}  // namespace lamella::worker
