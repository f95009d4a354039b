#pragma once
#include <atomic>
#include <stop_token>
#include <vector>

#include "store/backend.h"
#include "store/bytes.h"

namespace lamella::store {

struct Traffic {
  // A listing counts once, and so does a call with its retries.
  std::atomic<std::uint64_t> requests = 0;
  std::atomic<std::uint64_t> received_bytes = 0;
  std::atomic<std::uint64_t> sent_bytes = 0;
};

// An object is missing, malformed or has the wrong hash.
class Damaged : public Error {
 public:
  Damaged(std::string key, bool missing, const ErrorText& text)
      : Error(ErrorCode::damaged, text), key_(std::move(key)), missing_(missing) {}

  const std::string& key() const { return key_; }
  bool missing() const { return missing_; }

 private:
  std::string key_;
  bool missing_;
};

// A handle on the back end that adds one caller's timeout and counts the traffic. It is cheap to
// copy. Threads: any number.
class Link {
 public:
  // Every object but a pack is read whole, so its size is limited.
  static constexpr std::uint64_t kLargestObject = std::uint64_t{128} << 20;

  Link(Backend& backend, Traffic& traffic, Timeout timeout, bool concurrent)
      : backend_(&backend),
        traffic_(&traffic),
        timeout_(std::move(timeout)),
        concurrent_(concurrent) {}

  // Returns how many calls to make at once: `useful`, or 1 if this link must not use threads.
  std::size_t width(std::size_t useful) const { return concurrent_ ? useful : 1; }

  const std::stop_token& stop() const { return timeout_.stop; }

  std::optional<Object> get(const std::string& key) const;
  bool exists(const std::string& key) const;
  std::optional<Version> put(const std::string& key, std::string_view bytes,
                             const Condition& condition = {}) const;
  void remove(const std::string& key) const;
  std::vector<Listed> list(const std::string& prefix) const;

  // These throw Damaged if the object is missing. A range comes back short if the object ends
  // early.
  std::string require(const std::string& key) const;
  std::string require_range(const std::string& key, ByteRange range) const;

  // Runs a decoder, and names the object if that finds it malformed.
  template <typename Decode>
  auto decode(const std::string& key, Decode run) const {
    try {
      return run();
    } catch (const Malformed& malformed) {
      fail_as(key, malformed);
    }
  }
  [[noreturn]] void fail_as_missing(const std::string& key) const;
  std::string place_of(const std::string& key) const { return backend_->place_of(key); }

 private:
  [[noreturn]] void fail_as(const std::string& key, const Malformed& malformed) const;

  Backend* backend_;
  Traffic* traffic_;
  Timeout timeout_;
  bool concurrent_;
};

}  // namespace lamella::store
