// The in-flight region: shared memory that the front end keeps for us and hands to whoever serves
// it next. It says which requests were taken from a ring and not finished, which the ring itself
// cannot once completions overtake each other. The process may die between any two stores here.
#pragma once
#include <array>
#include <atomic>
#include <span>
#include <vector>

#include "transport/vhost_user/guest_memory.h"

namespace lamella::transport::vhost_user {

// One queue's part, laid out as the vhost-user specification suggests for split rings.
class alignas(64) InflightLog {
 public:
  // `order` grows with each request.
  void fetched(std::uint16_t head, std::uint64_t order) noexcept {
    entries_[head].order = order;
    keep_order();
    entries_[head].in_flight = 1;
    keep_order();
  }
  // Before the used index moves past the batch.
  void link(std::span<const std::uint16_t> batch) noexcept;
  // After it has.
  void settle(std::span<const std::uint16_t> batch, std::uint16_t used_index) noexcept;

  // Finishes an interrupted settle(), and returns the unfinished heads, oldest first.
  std::vector<std::uint16_t> recover(std::uint16_t ring_size, std::uint16_t used_index);
  // An order later than that of any unfinished head.
  std::uint64_t next_order(std::uint16_t ring_size) const noexcept;

 private:
  friend class InflightRegion;

  struct Entry {
    std::uint8_t in_flight;
    std::array<std::uint8_t, 5> padding;
    std::uint16_t next;
    std::uint64_t order;
  };

  static void keep_order() noexcept { std::atomic_signal_fence(std::memory_order_seq_cst); }

  std::uint64_t features_;
  std::uint16_t version_;
  std::uint16_t entry_count_;
  std::uint16_t last_batch_head_;
  std::uint16_t used_index_;
  // Not the size that the front end names: under QEMU's virtio-mmio the guest may pick a larger
  // one.
  std::array<Entry, kLargestQueue> entries_;
  // Ours, in what would be padding, and only in the first queue's part.
  std::uint8_t write_through_;
};

class InflightRegion {
 public:
  // A new region for `shape.queues` queues. Fills in the rest of the shape. Throws Error.
  static os::Fd create(InflightShape& shape);

  InflightRegion() = default;
  // Throws Error.
  InflightRegion(const InflightShape& shape, int fd);

  // Null if the region does not cover that queue.
  InflightLog* log(std::size_t queue) const noexcept {
    return queue < logs_.size() ? &logs_[queue] : nullptr;
  }

  // A front end does not repeat the guest's choice of cache mode when it reconnects, and a guest
  // that has turned the cache off never flushes. So that choice travels in the region too.
  bool write_through() const noexcept { return !logs_.empty() && logs_[0].write_through_ != 0; }
  void set_write_through(bool on) noexcept {
    if (!logs_.empty()) logs_[0].write_through_ = on ? 1 : 0;
  }

 private:
  SharedRange range_;
  std::span<InflightLog> logs_;
};

}  // namespace lamella::transport::vhost_user
