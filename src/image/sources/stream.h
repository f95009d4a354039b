// Bytes that are read once, in order. A stream borrows the one that it reads from. Calls throw
// Error, with ErrorCode::damaged if the bytes themselves are at fault.
#pragma once
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "os/fd.h"

namespace lamella::image {

class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  // Some more bytes, valid until the next call. Empty at the end, and ever after.
  virtual std::string_view next() = 0;
};

void drain(Stream& stream);
// Refuses more than kLargestDocumentBytes.
std::string read_document(Stream& stream);

struct FileRange {
  std::uint64_t at = 0;
  std::uint64_t bytes = 0;
};

// Part of a file, or without a range all that is left in a file or a pipe.
class FileStream final : public Stream {
 public:
  explicit FileStream(os::Fd fd, std::optional<FileRange> range = {});
  std::string_view next() override;

 private:
  os::Fd fd_;
  std::optional<FileRange> unread_;
  std::string buffer_;
};

// Shows the start of a stream without using it up.
class PeekedStream final : public Stream {
 public:
  PeekedStream(Stream& from, std::size_t bytes);
  // At least that many bytes, unless the stream is shorter.
  std::string_view head() const { return head_; }
  std::string_view next() override;

 private:
  Stream& from_;
  std::string head_;
  bool replayed_ = false;
};

// Tells of the bytes that pass.
class CountedStream final : public Stream {
 public:
  CountedStream(Stream& from, std::function<void(std::size_t)> count)
      : from_(from), count_(std::move(count)) {}
  std::string_view next() override;

 private:
  Stream& from_;
  std::function<void(std::size_t)> count_;
};

// Reads a few MiB ahead on a thread of its own, so that fetching, hashing and decompressing overlap
// with the reader's work. A failure arrives after the bytes before it.
class ReadAhead final : public Stream {
 public:
  explicit ReadAhead(Stream& from);
  std::string_view next() override;

 private:
  void produce(Stream& from, const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::string> ready_;
  std::deque<std::string> spare_;
  bool ended_ = false;
  std::exception_ptr failure_;
  std::string current_;
  std::jthread thread_;
};

}  // namespace lamella::image
