#pragma once
#include <sys/epoll.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "os/fd.h"

namespace lamella::os {

// Work that shows up in shared memory, where looking is cheaper than being woken.
class Poller {
 public:
  virtual ~Poller() = default;
  // Does a bounded amount of ready work, and says whether there was any. Called on every turn of
  // the loop, after descriptors and posted tasks, so it is also the place to finish a batch.
  virtual bool poll() = 0;
  // Arranges for a descriptor to wake the loop. Returns false if work arrived meanwhile.
  virtual bool prepare_to_sleep() = 0;
};

// One thread's loop. After a poller finds work it spins briefly; then it sleeps and uses no CPU.
// Threads: only post() may be called from others.
class EventLoop {
 public:
  using Task = std::function<void()>;
  using Handler = std::function<void(std::uint32_t events)>;

  // Keeps a descriptor watched, level-triggered. Drop it before closing the descriptor. A handler
  // may drop any watch, its own included.
  class Watch {
   public:
    Watch() noexcept = default;
    Watch(Watch&& other) noexcept { swap(other); }
    Watch& operator=(Watch other) noexcept {
      swap(other);
      return *this;
    }
    ~Watch();

    void set_events(std::uint32_t events);

   private:
    friend class EventLoop;
    void swap(Watch& other) noexcept;

    EventLoop* loop_ = nullptr;
    int fd_ = -1;
    std::uint64_t key_ = 0;
  };

  // Runs a task once after a delay, unless it is dropped first.
  class Timer {
   public:
    Timer(EventLoop& loop, std::chrono::nanoseconds delay, Task task);

   private:
    Fd fd_;
    Watch watch_;
  };

  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  // Throws Error, as for a descriptor that cannot be polled.
  [[nodiscard]] Watch watch(int fd, std::uint32_t events, Handler handler);
  void add_poller(Poller& poller);
  void remove_poller(Poller& poller);
  // Runs the task on the loop's thread, on a later turn.
  void post(Task task);

  void run();
  void stop() noexcept { stopping_ = true; }
  // Changes on each turn, and after each sleep.
  std::uint64_t turn() const noexcept { return turn_; }

 private:
  void run_posted();
  bool run_pollers();
  void sleep();
  void dispatch(int timeout_ms);

  Fd epoll_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Handler>> handlers_;
  std::uint64_t next_key_ = 1;
  std::vector<Poller*> pollers_;
  bool stopping_ = false;
  std::uint64_t turn_ = 0;

  std::mutex posted_mutex_;
  std::vector<Task> posted_;
  std::atomic<bool> has_posted_ = false;
  std::atomic<bool> asleep_ = false;
  Fd wake_;
  Watch wake_watch_;
};

}  // namespace lamella::os
