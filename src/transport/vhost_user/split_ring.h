// The device's view of a split virtqueue in guest memory. What it reads is not checked here.
#pragma once
#include <atomic>
#include <cstdint>
#include <optional>

#include "transport/vhost_user/guest_memory.h"

namespace lamella::transport::vhost_user {

// <linux/virtio_ring.h> does not compile as C++ in every kernel version, so these are spelled out.
inline constexpr std::uint64_t kIndirectDescriptors = bit(28);
inline constexpr std::uint64_t kEventIndex = bit(29);

struct Descriptor {
  static constexpr std::uint16_t kHasNext = 1, kWritable = 2, kIndirect = 4;

  std::uint64_t address;
  std::uint32_t bytes;
  std::uint16_t flags;
  std::uint16_t next;
};

class SplitRing {
 public:
  // Nothing unless every part is aligned and mapped.
  static std::optional<SplitRing> locate(const GuestMemory& memory, const RingState& state,
                                         bool event_index) noexcept;

  std::uint16_t size() const noexcept { return size_; }
  // `index` is below size().
  Descriptor descriptor(std::uint16_t index) const noexcept {
    return read_once<Descriptor>(descriptors_ + index);
  }

  std::uint16_t available_index() const noexcept { return load(available_[kIndex]); }
  std::uint16_t available_head(std::uint16_t position) const noexcept {
    return load(available_[kEntries + (position & (size_ - 1))]);
  }

  std::uint16_t used_index() const noexcept { return load(used_[kIndex]); }
  void put_used(std::uint16_t position, std::uint16_t head, std::uint32_t written) const noexcept {
    reinterpret_cast<Used*>(used_ + kEntries)[position & (size_ - 1)] = {head, written};
  }
  std::uint32_t used_head(std::uint16_t position) const noexcept {
    return read_once<Used>(reinterpret_cast<Used*>(used_ + kEntries) + (position & (size_ - 1)))
        .head;
  }
  // Shows the driver the entries before `index`.
  void publish_used(std::uint16_t index) const noexcept { store(used_[kIndex], index); }
  // Whether the driver wants to hear that the used index has moved like this.
  bool wants_interrupt(std::uint16_t before, std::uint16_t now) const noexcept;

  void suppress_kicks() const noexcept;
  // Asks for a kick once the entry at `position` is there. Look at the ring again afterwards.
  void request_kick(std::uint16_t position) const noexcept;

 private:
  struct Used {
    std::uint32_t head;
    std::uint32_t written;
  };

  // Both rings, in 16-bit words. After the entries comes the other side's event index.
  static constexpr std::size_t kFlags = 0, kIndex = 1, kEntries = 2;

  static std::uint16_t load(std::uint16_t& word) noexcept {
    return std::atomic_ref{word}.load(std::memory_order_acquire);
  }
  static void store(std::uint16_t& word, std::uint16_t value) noexcept {
    std::atomic_ref{word}.store(value, std::memory_order_release);
  }

  const Descriptor* descriptors_ = nullptr;
  std::uint16_t* available_ = nullptr;
  std::uint16_t* used_ = nullptr;
  std::uint16_t size_ = 0;
  bool event_index_ = false;
};

}  // namespace lamella::transport::vhost_user
