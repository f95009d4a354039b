#include "host/chore.h"

#include <spdlog/spdlog.h>

#include "os/error.h"

namespace lamella::host {

void Chore::start() {
  thread_ = std::jthread{[this](const std::stop_token& stop) { run(stop); }};
}

void Chore::wake(std::chrono::milliseconds within) {
  const std::scoped_lock lock{mutex_};
  const auto time = Clock::now() + within;
  if (time >= due_) return;
  due_ = time;
  woken_.notify_one();
}

void Chore::run(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kFirstRest{1000};
  constexpr std::chrono::milliseconds kLongestRest{60'000};
  auto rest = kFirstRest;
  while (!stop.stop_requested()) {
    std::unique_lock lock{mutex_};
    if (const auto due = due_; Clock::now() < due) {
      woken_.wait_until(lock, stop, due, [&] { return due_ != due; });
      continue;
    }
    due_ = Clock::time_point::max();
    lock.unlock();
    try {
      round_(stop);
      rest = kFirstRest;
    } catch (const std::exception& error) {
      if (!stop.stop_requested()) spdlog::warn("did not {}: {}", name_, error.what());
      wake(std::exchange(rest, std::min(2 * rest, kLongestRest)));
    }
  }
}

Progress until_stopped(std::stop_token stop) {
  return [stop = std::move(stop)](std::uint64_t, std::uint64_t) {
    if (stop.stop_requested()) fail(ErrorCode::cancelled, "the daemon is ending; try again");
  };
}

}  // namespace lamella::host
