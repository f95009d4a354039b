#pragma once
#include <thread>
#include <vector>

#include "host/host.h"

namespace lamella::host {

// A thread that replaces workers that die or are outdated, and ends attachments whose lease holder
// has ended.
class Supervisor {
 public:
  explicit Supervisor(Host& host)
      : host_(host), thread_([this](const std::stop_token& stop) { run(stop); }) {}

 private:
  void run(const std::stop_token& stop);
  void attend(const Workers::State& state, bool lease_is_over);
  void upgrade_one(const std::vector<Workers::State>& states);

  Host& host_;
  std::jthread thread_;
};

}  // namespace lamella::host
