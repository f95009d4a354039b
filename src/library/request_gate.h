#pragma once
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "transport/server.h"

namespace lamella::library {

// The library's transport: it hands requests from the host's threads to the device on the worker's
// thread. Their buffers are not copied.
class RequestGate {
 public:
  // The worker's side, which opens the gate until it is stopped. The gate outlives it.
  std::unique_ptr<transport::Server> serve(const transport::Endpoint& endpoint);

  // For any other thread. None if the gate is shut.
  std::optional<block::IoStatus> run(block::Operation operation, std::uint64_t offset,
                                     std::uint64_t length, os::Buffers buffers);
  bool is_open() const;
  std::uint64_t size() const noexcept { return size_; }
  bool read_only() const noexcept { return read_only_; }

 private:
  class Inside;
  class Waiter;

  mutable std::mutex mutex_;
  // Null while it is shut.
  Inside* inside_ = nullptr;
  std::atomic<std::uint64_t> size_ = 0;
  std::atomic<bool> read_only_ = false;
};

}  // namespace lamella::library
