// The client is the kernel. Each test mounts in a mount namespace of this process's own, and closes
// /dev/fuse at its end, which fails whatever still waits.
#include "transport/fuse/server.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include <future>
#include <thread>

#include "os/error.h"
#include "os/files.h"
#include "support/memory_device.h"
#include "transport/fuse/state.h"
#include "transport/state_file.h"

namespace lamella::transport {
namespace {

constexpr off_t kMiB = off_t{1} << 20;
constexpr off_t kDiskBytes = 40 * kMiB;

// An errno, or 0.
int cause_of(ssize_t result) { return result < 0 ? errno : 0; }

class Fuse : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!channel || ::unshare(CLONE_NEWNS) != 0) GTEST_SKIP() << "it takes root and /dev/fuse";
    ASSERT_EQ(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
    os::open_file(path, O_CREAT | O_WRONLY);
    const auto options =
        fmt::format("fd={},rootmode=100000,user_id=0,group_id=0,default_permissions,max_read={}",
                    channel.get(), kLargestFuseTransfer);
    ASSERT_EQ(::mount("test", path.c_str(), "fuse", 0, options.c_str()), 0);
    start();
    thread = std::thread{[this] { loop.run(); }};
    file = os::open_file(path, O_RDWR);
  }

  void TearDown() override {
    if (!thread.joinable()) return;
    on_loop([&] { loop.stop(); });
    thread.join();
    server.reset();
    channel = {};
    ::umount2(path.c_str(), MNT_DETACH);
  }

  void start() { server = make_fuse_server({loop, device, channel.get(), state.get(), "disk"}); }

  // As a kill does: the device forgets its requests, and nobody answers them.
  void replace_server() {
    on_loop([&] {
      server.reset();
      device.held.clear();
      device.holding = false;
      start();
    });
  }

  template <typename Work>
  auto on_loop(Work work) -> decltype(work()) {
    auto task = std::make_shared<std::packaged_task<decltype(work())()>>(work);
    auto result = task->get_future();
    loop.post([task] { (*task)(); });
    return result.get();
  }

  void await_held(std::size_t requests) {
    while (on_loop([&] { return device.held.size(); }) < requests) std::this_thread::yield();
  }
  std::size_t clients() {
    return on_loop([&] { return server->clients(); });
  }
  ssize_t write(const std::string& text, off_t at) const {
    return ::pwrite(file.get(), text.data(), text.size(), at);
  }
  std::string read(std::size_t bytes, off_t at) const {
    std::string text(bytes, '?');
    text.resize(std::max<ssize_t>(::pread(file.get(), text.data(), bytes, at), 0));
    return text;
  }

  os::TemporaryDirectory directory;
  os::Path path = directory.path() / "disk";
  os::Fd channel{::open("/dev/fuse", O_RDWR | O_NONBLOCK | O_CLOEXEC)};
  os::Fd state = os::make_memory_file("state", 0);
  os::EventLoop loop;
  test::MemoryDevice device{kDiskBytes};
  std::unique_ptr<Server> server;
  std::thread thread;
  os::Fd file;
};

TEST_F(Fuse, MovesBytesOfAnySizeAndAlignmentAndStopsAtTheEnd) {
  std::string large(kMiB + 77, ' ');
  for (std::size_t i = 0; i < large.size(); ++i) large[i] = static_cast<char>(i % 251);
  EXPECT_EQ(write(large, 13), std::ssize(large));
  EXPECT_TRUE(read(large.size(), 13) == large);

  EXPECT_EQ(write("tail", kDiskBytes - 2), 2);
  EXPECT_EQ(cause_of(write("x", kDiskBytes)), ENOSPC);
  EXPECT_EQ(read(10, kDiskBytes - 2), "ta");
  EXPECT_EQ(read(10, kDiskBytes + 5), "");
  EXPECT_EQ(cause_of(::ftruncate(file.get(), 0)), EPERM);
  EXPECT_EQ(::ftruncate(file.get(), kDiskBytes), 0);
}

TEST_F(Fuse, PassesOnSyncsAndErrors) {
  EXPECT_EQ(write("a", 0), 1);
  EXPECT_EQ(on_loop([&] { return device.durable_writes + device.flushes; }), 0U);
  EXPECT_EQ(::fdatasync(file.get()), 0);
  EXPECT_EQ(on_loop([&] { return device.flushes; }), 1U);
  file = os::open_file(path, O_RDWR | O_DSYNC);
  EXPECT_EQ(write("b", 0), 1);
  EXPECT_EQ(on_loop([&] { return device.durable_writes; }), 1U);

  on_loop([&] { device.forced_status = block::IoStatus::no_space; });
  EXPECT_EQ(cause_of(write("c", 0)), ENOSPC);
  on_loop([&] { device.forced_status = block::IoStatus::io_error; });
  EXPECT_EQ(cause_of(::fsync(file.get())), EIO);
}

TEST_F(Fuse, ZeroesAndFindsHoles) {
  constexpr int kPunch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  ASSERT_EQ(write(std::string(3 * kMiB, 'x'), 30 * kMiB), 3 * kMiB);
  EXPECT_EQ(::fallocate(file.get(), kPunch, 31 * kMiB, kMiB), 0);
  EXPECT_EQ(::fallocate(file.get(), FALLOC_FL_ZERO_RANGE, 30 * kMiB + 1, 2), 0);
  EXPECT_EQ(read(4, 30 * kMiB), std::string("x\0\0x", 4));
  EXPECT_EQ(::lseek(file.get(), 0, SEEK_DATA), 30 * kMiB);
  EXPECT_EQ(::lseek(file.get(), 30 * kMiB, SEEK_HOLE), 31 * kMiB);
  EXPECT_EQ(::lseek(file.get(), 31 * kMiB, SEEK_DATA), 32 * kMiB);
  EXPECT_EQ(cause_of(::lseek(file.get(), 33 * kMiB, SEEK_DATA)), ENXIO);

  ASSERT_EQ(write("x", kDiskBytes - 1), 1);
  EXPECT_EQ(::lseek(file.get(), kDiskBytes - 1, SEEK_HOLE), kDiskBytes);
  EXPECT_EQ(cause_of(::fallocate(file.get(), FALLOC_FL_ZERO_RANGE, kDiskBytes, 1)), ENOSPC);
  EXPECT_EQ(cause_of(::fallocate(file.get(), 0, 0, kMiB)), EOPNOTSUPP);
}

TEST_F(Fuse, AHandleThatHasJustClosedIsGone) {
  for (int round = 0; round < 200; ++round) {
    EXPECT_EQ(clients(), 1U);
    file = {};
    EXPECT_EQ(clients(), 0U);
    file = os::open_file(path, O_RDWR);
  }
}

TEST_F(Fuse, TheNextServerAnswersWhatTheLastHadTaken) {
  ASSERT_EQ(::chmod(path.c_str(), 0640), 0);
  ASSERT_EQ(write("old", 0), 3);
  on_loop([&] { device.holding = true; });
  auto written = std::async(std::launch::async, [&] { return write("new", kMiB); });
  await_held(1);
  // More than there are slots, so that some still wait in the kernel.
  std::vector<std::future<std::string>> reads;
  while (reads.size() < fuse::State::kSlots + 4) {
    reads.push_back(std::async(std::launch::async, [&] { return read(3, 0); }));
  }
  await_held(fuse::State::kSlots);

  replace_server();
  EXPECT_EQ(written.get(), 3);
  for (auto& one : reads) EXPECT_EQ(one.get(), "old");
  EXPECT_EQ(read(3, kMiB), "new");
  EXPECT_EQ(clients(), 1U);
  struct stat info{};
  EXPECT_EQ(::fstat(file.get(), &info), 0);
  EXPECT_EQ(info.st_mode, S_IFREG | 0640U);
}

TEST_F(Fuse, TheNextServerDoesNotRepeatWhatWasAnswered) {
  ASSERT_EQ(write("first", 0), 5);
  on_loop([&] {
    server.reset();
    // As if it had died just before freeing the slot.
    const StateFile<fuse::State> left{state.get()};
    for (fuse::Slot& slot : left->slots)
      slot.header.len = slot.header.opcode == FUSE_WRITE ? 85 : 0;
    device.bytes[0] = std::byte{'F'};
    start();
  });
  EXPECT_EQ(read(5, 0), "First");
}

TEST_F(Fuse, StopWaitsForTheDevice) {
  on_loop([&] { device.holding = true; });
  auto written = std::async(std::launch::async, [&] { return write("x", 0); });
  await_held(1);
  bool stopped = false;
  on_loop([&] { server->stop([&] { stopped = true; }); });
  EXPECT_FALSE(on_loop([&] { return stopped; }));
  on_loop([&] { device.release(); });
  EXPECT_EQ(written.get(), 1);
  EXPECT_TRUE(on_loop([&] { return stopped; }));
}

}  // namespace
}  // namespace lamella::transport
