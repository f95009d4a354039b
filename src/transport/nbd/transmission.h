#pragma once
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <span>

#include "block/device.h"
#include "transport/nbd/command.h"
#include "transport/nbd/shared.h"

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
  Transmission(Shared& shared, std::uint16_t connection, std::function<void()> answered)
      : shared_(shared),
        connection_(connection),
        state_(shared.state.connections[connection]),
        on_answered_(std::move(answered)) {}
  Transmission(const Transmission&) = delete;
  Transmission& operator=(const Transmission&) = delete;

  // Takes on the records of an earlier server. Throws Error.
  void resume(std::span<Record* const> records, Negotiated negotiated);
  // What these add counts for a successor once the cursor has been committed.
  void add(const RequestHeader& header, const Cursor& cursor, Buffer payload) noexcept;
  // Queues words of the handshake. Throws std::bad_alloc.
  void say(Bytes words, const Cursor& cursor);
  void start_waiting() noexcept;

  bool can_start() const noexcept { return !waiting_.empty() && has_room(); }
  bool wants_more() const noexcept { return waiting_.empty() && has_room(); }
  bool has_replies() const noexcept { return !answered_.empty(); }
  bool idle() const noexcept { return waiting_.empty() && running_.empty() && answered_.empty(); }

  // Points `parts` at the next unsent bytes, and returns how many of them it used.
  std::size_t gather_replies(std::span<iovec> parts) noexcept;
  void drop_sent_replies() noexcept;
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
    bool inherited = false;
  };

  Entry& enlist(std::list<Entry>& list, Record& record, Negotiated negotiated,
                Buffer buffer) noexcept;
  bool has_room() const noexcept;
  void answer(Entry& entry, Errno error) noexcept;
  void queue_reply(Entry& entry) noexcept;
  void drop_first_reply() noexcept;

  Shared& shared_;
  std::uint16_t connection_;
  ConnectionState& state_;
  std::function<void()> on_answered_;
  // Entries move by splicing, which cannot fail and leaves them where the device knows them.
  std::list<Entry> waiting_;
  std::list<Entry> running_;
  std::list<Entry> answered_;
  // By running and answered requests.
  std::size_t held_bytes_ = 0;
  std::uint64_t next_reply_at_ = 0;
};

}  // namespace lamella::transport::nbd
