#pragma once
#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "os/event_loop.h"
#include "os/files.h"
#include "os/mapping.h"
#include "os/socket.h"
#include "support/memory_device.h"
#include "transport/nbd/server.h"

namespace lamella::test {

using Data = std::vector<std::byte>;

inline constexpr std::size_t kMiB = std::size_t{1} << 20;

// No byte of it is zero.
inline Data noise(std::size_t bytes, unsigned seed) {
  std::minstd_rand random{seed + 1};
  Data data(bytes);
  for (std::byte& b : data) b = static_cast<std::byte>(random() % 255 + 1);
  return data;
}

// An NBD server over a MemoryDevice, with its loop on a thread.
class NbdRig : public ::testing::Test {
 public:
  NbdRig(const NbdRig&) = delete;
  NbdRig& operator=(const NbdRig&) = delete;

 protected:
  static constexpr std::size_t kDiskBytes = 2 * kMiB;

  NbdRig() = default;
  ~NbdRig() override {
    release();
    if (!stopped.valid()) stop();
    stopped.wait();
    on_loop([&] { loop.stop(); });
    thread.join();
  }

  template <typename Work>
  auto on_loop(Work work) -> decltype(work()) {
    auto task = std::make_shared<std::packaged_task<decltype(work())()>>(work);
    auto result = task->get_future();
    loop.post([task] { (*task)(); });
    return result.get();
  }

  // The deadline only turns a hang into a failure.
  template <typename Condition>
  bool eventually(Condition holds) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{60};
    while (!on_loop(holds)) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::yield();
    }
    return true;
  }

  // Gives the server every chance to do what it should not.
  void turn_loop() {
    for (int turn = 0; turn < 100; ++turn) on_loop([] {});
  }

  void hold() {
    on_loop([&] { device.holding = true; });
  }
  bool comes_to_hold(std::size_t requests) {
    return eventually([&] { return device.held.size() == requests; });
  }
  void release() {
    on_loop([&] { device.release(); });
  }
  void grow(std::size_t bytes) {
    on_loop([&] {
      device.bytes.resize(bytes);
      server->capacity_changed();
    });
  }
  Data stored(std::size_t offset, std::size_t bytes) {
    return on_loop([&] {
      const std::byte* start = device.bytes.data() + offset;
      return Data(start, start + bytes);
    });
  }
  std::size_t clients() {
    return on_loop([&] { return server->clients(); });
  }
  void stop() {
    stopped = stopping.get_future();
    on_loop([&] { server->stop([&] { stopping.set_value(); }); });
  }

  os::TemporaryDirectory directory;
  os::Path socket = directory.path() / "nbd.sock";
  os::Fd listener = os::listen_at(socket);
  os::Fd state_file = os::make_memory_file("state", 0);
  os::EventLoop loop;
  MemoryDevice device{kDiskBytes};
  std::unique_ptr<transport::Server> server =
      transport::make_nbd_server({loop, device, listener.get(), state_file.get(), "disk"});
  std::promise<void> stopping;
  std::future<void> stopped;
  std::thread thread{[this] { loop.run(); }};
};

}  // namespace lamella::test
