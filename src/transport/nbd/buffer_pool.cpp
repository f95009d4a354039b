#include "transport/nbd/buffer_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

namespace lamella::transport::nbd {
namespace {

constexpr std::size_t kSmallestCapacity = 4096;
constexpr std::size_t kMostSpareBytes = std::size_t{4} << 20;

}  // namespace

BufferPool::~BufferPool() { release_all_but(0); }

Buffer BufferPool::take(std::size_t bytes) noexcept {
  const std::size_t capacity = std::bit_ceil(std::max(bytes, kSmallestCapacity));
  void* start = nullptr;
  if (Spare*& first = spares_[std::countr_zero(capacity)]; first != nullptr) {
    start = std::exchange(first, first->next);
    spare_bytes_ -= capacity;
  } else {
    start = ::mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return {};
  }
  return {static_cast<std::byte*>(start), {this, capacity}};
}

void BufferPool::give_back(std::byte* start, std::size_t capacity) noexcept {
  const auto fits = [&] { return spare_bytes_ + capacity <= kMostSpareBytes; };
  // Leftovers of an earlier load must not crowd out the size in use now.
  if (!fits() && capacity <= kMostSpareBytes) release_all_but(capacity);
  if (!fits()) {
    ::munmap(start, capacity);
    return;
  }
  Spare*& first = spares_[std::countr_zero(capacity)];
  first = new (start) Spare{first};
  spare_bytes_ += capacity;
}

void BufferPool::release_all_but(std::size_t kept_capacity) noexcept {
  for (std::size_t capacity = kSmallestCapacity; capacity <= kMostSpareBytes; capacity *= 2) {
    if (capacity == kept_capacity) continue;
    Spare*& first = spares_[std::countr_zero(capacity)];
    while (first != nullptr) {
      ::munmap(std::exchange(first, first->next), capacity);
      spare_bytes_ -= capacity;
    }
  }
}

}  // namespace lamella::transport::nbd
