#pragma once
#include <condition_variable>
#include <mutex>
#include <set>
#include <string>
#include <thread>

namespace lamella::host {

struct Host;

// A thread that merges the top layers of what is attached once they grow many, and swaps the result
// in under the worker. A merged layer is only a shortcut: the layers that it stands for stay.
class Flattener {
 public:
  explicit Flattener(Host& host)
      : host_(host), thread_([this](const std::stop_token& stop) { run(stop); }) {}

  // The stack beneath this name may have grown. Any thread.
  void consider(const std::string& name);

 private:
  void run(const std::stop_token& stop);

  Host& host_;
  std::mutex mutex_;
  std::condition_variable_any wanted_;
  std::set<std::string> names_;
  std::jthread thread_;
};

}  // namespace lamella::host
