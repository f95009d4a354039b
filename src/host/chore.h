#pragma once
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "os/progress.h"

namespace lamella::host {

// Background work on a thread of its own, which sleeps until it is woken. A round that throws is
// logged and tried again, ever more seldom. Threads: any.
class Chore {
 public:
  using Round = std::function<void(const std::stop_token&)>;

  // `name` finishes the sentence "did not ...".
  Chore(std::string name, Round round) : name_(std::move(name)), round_(std::move(round)) {}

  // Until then, wakes only add up.
  void start();
  // Waits for the round under way.
  void stop() { thread_ = {}; }
  // Sees that a round begins within that time.
  void wake(std::chrono::milliseconds within = {});

 private:
  using Clock = std::chrono::steady_clock;

  void run(const std::stop_token& stop);

  std::string name_;
  Round round_;
  std::mutex mutex_;
  std::condition_variable_any woken_;
  Clock::time_point due_ = Clock::time_point::max();
  std::jthread thread_;
};

// Cancels long work once the token is stopped.
Progress until_stopped(std::stop_token stop);

}  // namespace lamella::host
