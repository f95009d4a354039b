#pragma once
#include <array>
#include <cstddef>
#include <memory>

namespace lamella::transport::nbd {

// Payload memory, mapped straight from the OS: malloc would keep the peak of a burst for good.
// A few MiB stay for reuse, which spares a steady load its system calls and page faults.
class BufferPool {
 public:
  struct GiveBack {
    BufferPool* pool;
    std::size_t capacity;
    void operator()(std::byte* start) const noexcept { pool->give_back(start, capacity); }
  };
  using Buffer = std::unique_ptr<std::byte, GiveBack>;

  BufferPool() = default;
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  // Page-aligned, with any contents. Null if memory has run out.
  Buffer take(std::size_t bytes) noexcept;

 private:
  // Written into the start of a buffer while nobody uses it.
  struct Spare {
    Spare* next;
  };

  void give_back(std::byte* start, std::size_t capacity) noexcept;
  void release_all_but(std::size_t kept_capacity) noexcept;

  // Indexed by the logarithm of the capacity.
  std::array<Spare*, 64> spares_{};
  std::size_t spare_bytes_ = 0;
};

using Buffer = BufferPool::Buffer;

inline std::size_t capacity_of(const Buffer& buffer) noexcept {
  return buffer ? buffer.get_deleter().capacity : 0;
}

}  // namespace lamella::transport::nbd
