#pragma once
#include <deque>
#include <list>
#include <thread>

#include "host/host.h"
#include "os/event_loop.h"
#include "os/thread_pool.h"

namespace lamella::host {

// Answers the workers' requests for absent blocks. Threads: any.
class SupplyServer {
 public:
  explicit SupplyServer(Host& host);
  // Cancel the host's store first.
  ~SupplyServer();

  // Gives a worker a new line to us.
  void connect(worker::Client& client);
  // After the deadline has changed.
  void connect_all();
  // Runs other work for the store on our threads.
  void run_later(std::function<void()> work);

 private:
  struct Line {
    std::shared_ptr<os::Fd> socket;
    os::EventLoop::Watch watch;
    std::deque<std::function<void()>> waiting;
    std::size_t running = 0;
  };

  void on_readable(std::list<Line>::iterator line);
  void run_in_turn();
  int supply(const block::Need& need, std::chrono::steady_clock::time_point asked);

  Host& host_;
  os::EventLoop loop_;
  os::ThreadPool pool_;
  std::list<Line> lines_;
  std::size_t running_ = 0;
  std::jthread thread_;
};

}  // namespace lamella::host
