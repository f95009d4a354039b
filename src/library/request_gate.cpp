#include "library/request_gate.h"

#include <chrono>
#include <condition_variable>
#include <utility>

namespace lamella::library {

class RequestGate::Inside final : public transport::Server, private os::Poller {
 public:
  Inside(RequestGate& gate, const transport::Endpoint& endpoint)
      : gate_(gate), loop_(endpoint.loop), device_(endpoint.device) {
    loop_.add_poller(*this);
  }
  ~Inside() override {
    shut();
    loop_.remove_poller(*this);
  }

  // The host has the disk open for as long as there is a worker.
  std::size_t clients() override { return 1; }
  void capacity_changed() override { gate_.size_ = device_.size(); }

  void stop(std::function<void()> stopped) override {
    shut();
    // Tasks run in order, so all that got through the gate is in the device by then.
    loop_.post([this, stopped = std::move(stopped)] {
      stopped_ = stopped;
      report_if_stopped();
    });
  }

  // The one call for other threads, which hold the gate's mutex.
  void admit(block::Request& request) {
    loop_.post([this, &request] {
      ++in_flight_;
      device_.submit(request);
    });
  }

  void finished() {
    --in_flight_;
    worked_ = true;
    report_if_stopped();
  }

 private:
  // Being a poller keeps the loop awake for a moment, in which the next request often comes.
  bool poll() override { return std::exchange(worked_, false); }
  bool prepare_to_sleep() override { return true; }

  void shut() {
    const std::scoped_lock lock{gate_.mutex_};
    gate_.inside_ = nullptr;
  }

  void report_if_stopped() {
    if (stopped_ && in_flight_ == 0) loop_.post(std::exchange(stopped_, nullptr));
  }

  RequestGate& gate_;
  os::EventLoop& loop_;
  block::Device& device_;
  std::size_t in_flight_ = 0;
  bool worked_ = false;
  std::function<void()> stopped_;
};

class RequestGate::Waiter final : public block::Request {
 public:
  void enter(Inside& inside) {
    inside_ = &inside;
    inside.admit(*this);
  }

  void finish(block::IoStatus status) noexcept override {
    inside_->finished();
    // All under the lock, since the waiter frees this as soon as it can have that.
    const std::scoped_lock lock{mutex_};
    status_ = status;
    done_ = true;
    changed_.notify_one();
  }

  block::IoStatus wait() {
    // A cached request is over sooner than a thread can sleep and wake.
    const auto until = std::chrono::steady_clock::now() + kSpin;
    while (!done_ && std::chrono::steady_clock::now() < until) {
    }
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return done_.load(); });
    return status_;
  }

 private:
  static constexpr std::chrono::microseconds kSpin{10};

  Inside* inside_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> done_ = false;
  block::IoStatus status_ = block::IoStatus::io_error;
};

std::unique_ptr<transport::Server> RequestGate::serve(const transport::Endpoint& endpoint) {
  auto inside = std::make_unique<Inside>(*this, endpoint);
  size_ = endpoint.device.size();
  read_only_ = endpoint.device.read_only();
  const std::scoped_lock lock{mutex_};
  inside_ = inside.get();
  return inside;
}

std::optional<block::IoStatus> RequestGate::run(block::Operation operation, std::uint64_t offset,
                                                std::uint64_t length, os::Buffers buffers) {
  Waiter request;
  request.operation = operation;
  request.offset = offset;
  request.length = length;
  request.buffers = buffers;
  {
    const std::scoped_lock lock{mutex_};
    if (inside_ == nullptr) return std::nullopt;
    request.enter(*inside_);
  }
  return request.wait();
}

bool RequestGate::is_open() const {
  const std::scoped_lock lock{mutex_};
  return inside_ != nullptr;
}

}  // namespace lamella::library
