#include "transport/vhost_user/split_ring.h"

namespace lamella::transport::vhost_user {
namespace {

constexpr std::uint16_t kAvailableNoInterrupt = 1;
constexpr std::uint16_t kUsedNoKick = 1;
// The flags, the index and the event index.
constexpr std::size_t kRingOverheadBytes = 6;

template <typename T>
T* locate_part(const GuestMemory& memory, std::uint64_t address, std::size_t bytes,
               std::size_t alignment) {
  std::byte* start = memory.at_user_address(address, bytes);
  if (reinterpret_cast<std::uintptr_t>(start) % alignment != 0) return nullptr;
  return reinterpret_cast<T*>(start);
}

}  // namespace

std::optional<SplitRing> SplitRing::locate(const GuestMemory& memory, const RingState& state,
                                           bool event_index) noexcept {
  SplitRing ring;
  ring.size_ = state.size;
  ring.event_index_ = event_index;
  ring.descriptors_ = locate_part<Descriptor>(memory, state.descriptors_address,
                                              state.size * sizeof(Descriptor), sizeof(Descriptor));
  ring.available_ = locate_part<std::uint16_t>(
      memory, state.available_address, kRingOverheadBytes + state.size * sizeof(std::uint16_t),
      alignof(std::uint16_t));
  ring.used_ = locate_part<std::uint16_t>(
      memory, state.used_address, kRingOverheadBytes + state.size * sizeof(Used), alignof(Used));
  if (state.size == 0 || ring.descriptors_ == nullptr || ring.available_ == nullptr ||
      ring.used_ == nullptr) {
    return std::nullopt;
  }
  return ring;
}

bool SplitRing::wants_interrupt(std::uint16_t before, std::uint16_t now) const noexcept {
  // The driver states its wish and then reads the index; we do the reverse, so one sees the other.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (!event_index_) return (load(available_[kFlags]) & kAvailableNoInterrupt) == 0;
  const std::uint16_t event = load(available_[kEntries + size_]);
  return static_cast<std::uint16_t>(now - event - 1) < static_cast<std::uint16_t>(now - before);
}

void SplitRing::suppress_kicks() const noexcept {
  // An event index that the driver has passed already asks for nothing.
  if (!event_index_) store(used_[kFlags], kUsedNoKick);
}

void SplitRing::request_kick(std::uint16_t position) const noexcept {
  if (event_index_) {
    store(used_[kEntries + size_ * sizeof(Used) / sizeof(std::uint16_t)], position);
  } else {
    store(used_[kFlags], 0);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

}  // namespace lamella::transport::vhost_user
