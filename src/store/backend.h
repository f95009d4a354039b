// The interface to a directory or a bucket. The rest of this folder reaches objects only through
// it.
#pragma once
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "os/error.h"

namespace lamella::store {

// The store could not be reached, or kept failing, for as long as the caller would wait.
class Unavailable : public Error {
 public:
  explicit Unavailable(const ErrorText& text) : Error(ErrorCode::failed, text) {}
};

// How long one call may go on trying.
struct Timeout {
  // The limit counts from the start of the call, and starts again whenever bytes of an object move.
  std::chrono::milliseconds limit{60'000};
  // A stop request ends the call promptly, with ErrorCode::cancelled.
  std::stop_token stop;
};

// An object's version changes whenever its bytes do.
using Version = std::string;

struct Object {
  std::string bytes;
  Version version;
};

struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

struct Listed {
  std::string key;
  std::uint64_t size = 0;
  // Seconds since 1970, by the store's clock. It is used only for display and sorting.
  std::int64_t modified = 0;
};

// The precondition of a put. Some S3 servers, MinIO among them, let `unchanged` pass for an object
// that has been removed.
struct Condition {
  enum class Kind : std::uint8_t { always, absent, unchanged };

  static Condition absent() { return {Kind::absent}; }
  static Condition unchanged(Version since) { return {Kind::unchanged, std::move(since)}; }

  Kind kind = Kind::always;
  Version version;
};

// A key consists of parts joined by '/'. A part has at most 200 of the characters A-Z a-z 0-9 . _ -
// @, and does not start with '.'. No key is a directory of another. A write is atomic, is durable
// once it returns, and is seen by every later call from any host.
//
// Threads: any number. Calls block, retry transient failures, and throw Unavailable or another
// Error, whose message names the object and never a credential.
class Backend {
 public:
  virtual ~Backend() = default;

  // Returns nothing if the object does not exist. Throws ErrorCode::damaged if it has more than
  // `max_bytes`.
  virtual std::optional<Object> get(const std::string& key, std::uint64_t max_bytes,
                                    const Timeout& timeout) = 0;
  // Returns nothing if the object does not exist, and fewer bytes if it ends before the range does.
  virtual std::optional<std::string> get_range(const std::string& key, ByteRange range,
                                               const Timeout& timeout) = 0;
  virtual bool exists(const std::string& key, const Timeout& timeout) = 0;
  // Returns nothing if the condition failed. A retry that finds its own earlier write counts as a
  // success.
  virtual std::optional<Version> put(const std::string& key, std::string_view bytes,
                                     const Condition& condition, const Timeout& timeout) = 0;
  // Succeeds even if the object does not exist.
  virtual void remove(const std::string& key, const Timeout& timeout) = 0;
  // Visits every key that starts with `prefix`, at any depth and in any order. A key that exists
  // throughout the call is never missed, even if it is being replaced. `visit` may call the back
  // end.
  virtual void list(const std::string& prefix, const std::function<void(const Listed&)>& visit,
                    const Timeout& timeout) = 0;

  // Returns the URL or path of a key, for messages. An empty key stands for the store itself.
  virtual std::string place_of(const std::string& key) const = 0;
};

}  // namespace lamella::store
