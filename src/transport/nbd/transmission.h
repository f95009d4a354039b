#pragma once
#include <sys/uio.h>

#include <cstddef>
#include <functional>
#include <list>
#include <span>

#include "block/device.h"
#include "transport/nbd/command.h"

namespace lamella::transport::nbd {

// One connection's requests, from their arrival until their replies are sent. Each is waiting,
// then running in the device, then answered. It knows no socket.
//
// Back-pressure: a request starts only while those already started hold little, and the connection
// reads only while nothing waits. A read gets its buffer when it starts, so a client that ignores
// its replies costs the budget, one large request and one batch of headers.
class Transmission {
 public:
  // `answered` says that there is a new reply. It may be called from inside the device.
  Transmission(block::Device& device, BufferPool& pool, std::function<void()> answered)
      : device_(device), pool_(pool), on_answered_(std::move(answered)) {}
  Transmission(const Transmission&) = delete;
  Transmission& operator=(const Transmission&) = delete;

  void add(const RequestHeader& header, Negotiated negotiated, Buffer payload);
  void start_waiting() noexcept;

  bool can_start() const noexcept { return !waiting_.empty() && has_room(); }
  bool wants_more() const noexcept { return waiting_.empty() && has_room(); }
  bool has_replies() const noexcept { return !answered_.empty(); }
  bool idle() const noexcept { return waiting_.empty() && running_.empty() && answered_.empty(); }

  // Points `parts` at the next unsent bytes, and returns how many of them it used.
  std::size_t gather_replies(std::span<iovec> parts) noexcept;
  void mark_sent(std::size_t bytes) noexcept;
  // Nobody listens any more. From now on only requests that change something run.
  void discard_replies() noexcept;

 private:
  struct Entry final : Command {
    using Command::Command;
    void finish(block::IoStatus status) noexcept override {
      owner->answer(*this, error_for(status));
    }

    Transmission* owner = nullptr;
    std::list<Entry>::iterator place;
  };

  bool has_room() const noexcept;
  void answer(Entry& entry, Errno error) noexcept;
  void drop_first_reply() noexcept;

  block::Device& device_;
  BufferPool& pool_;
  std::function<void()> on_answered_;
  // Entries move by splicing, which cannot fail and leaves them where the device knows them.
  std::list<Entry> waiting_;
  std::list<Entry> running_;
  std::list<Entry> answered_;
  // By running and answered requests.
  std::size_t held_bytes_ = 0;
  std::size_t sent_of_first_reply_ = 0;
  bool discarding_ = false;
};

}  // namespace lamella::transport::nbd
