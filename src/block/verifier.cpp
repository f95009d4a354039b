#include "block/verifier.h"

#include <algorithm>
#include <array>

#include "block/buffer_cursor.h"
#include "block/partial_file.h"
#include "os/error.h"

namespace lamella::block {
namespace {

constexpr BlockIndex kBlocksComparedAtOnce = 256;

// Consumes one block.
Sum sum_of_next(BufferCursor& blocks) {
  BufferCursor start = blocks;
  Sum sum = 0;
  blocks.advance(kBlockBytes, [&](const std::byte* part, std::size_t size) {
    if (size == kBlockBytes) sum = sum_of({part, size});
  });
  if (sum != 0) return sum;
  std::array<std::byte, kBlockBytes> joined;
  start.copy_to(joined.data(), kBlockBytes);
  return sum_of(joined);
}

}  // namespace

int Layer::read(std::uint64_t at, os::Buffers out, os::Wait wait) const noexcept {
  return verifier ? verifier->read(at, out, wait) : data->read(at, out, wait);
}

void Layer::rethrow_failure() const {
  std::exception_ptr failure = partial != nullptr ? partial->fetch_failure() : nullptr;
  if (!failure && verifier) failure = verifier->repair_failure();
  if (failure) std::rethrow_exception(failure);
}

int Verifier::ordinal_of(BlockIndex block, os::Wait wait, std::uint64_t& ordinal) const noexcept {
  if (!has_numbering_.load(std::memory_order_acquire)) {
    if (wait == os::Wait::never) return EAGAIN;
    const std::scoped_lock lock{mutex_};
    try {
      if (!numbering_) numbering_.emplace(list_->layer, DataBlocks::BadPages::go_around);
    } catch (const Error&) {
      return kDamaged;
    }
    has_numbering_.store(true, std::memory_order_release);
  }
  return numbering_->ordinal_of(block, wait, ordinal);
}

int Verifier::expected(BlockIndex first, std::span<Sum> out, os::Wait wait) const noexcept {
  if (tree_) return tree_->get(first, out, wait);
  std::uint64_t ordinal = 0;
  if (const int cause = ordinal_of(first, wait, ordinal)) return cause;
  if (const int cause = list_->file.read_into(ordinal, out, wait)) return cause;
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (out[i] != 0 || files_.partial == nullptr) continue;
    out[i] = files_.partial->fetched_sum(list_->layer->header().end_block, ordinal + i);
  }
  return 0;
}

int Verifier::compare(std::uint64_t at, os::Buffers blocks, os::Wait wait) const noexcept {
  std::array<Sum, kBlocksComparedAtOnce> room;
  BufferCursor cursor{blocks};
  const BlockIndex end = block_at(at + os::bytes_in(blocks));
  for (BlockIndex block = block_at(at); block < end; block += room.size()) {
    const auto sums = std::span{room}.first(std::min(room.size(), end - block));
    if (const int cause = expected(block, sums, wait)) return cause;
    for (const Sum sum : sums) {
      if (sum_of_next(cursor) != sum && (sum != 0 || !tree_)) return kDamaged;
    }
  }
  return 0;
}

bool Verifier::passes(std::uint64_t at, os::Buffers blocks) const noexcept {
  return compare(at, blocks, os::Wait::never) == 0;
}

int Verifier::read_blocks(std::uint64_t at, os::Buffers out, os::Wait wait) const noexcept {
  int cause = files_.data->read(at, out, wait);
  if (cause == EIO && files_.partial != nullptr && files_.partial->fetch_failure()) return cause;
  if (cause == 0) cause = compare(at, out, wait);
  // A bad sector and a file that was cut short are repaired like a flipped bit.
  return cause == EIO || cause == ENODATA ? kDamaged : cause;
}

int Verifier::read_and_repair(BlockIndex first, std::span<std::byte> out,
                              os::Wait wait) const noexcept {
  const iovec buffer{out.data(), out.size()};
  const FetchRequest request{files_.id, first, first + block_at(out.size()), 1};
  return repairs_.read_with_retries(
      request, wait, [&] { return read_blocks(start_of(first), {&buffer, 1}, wait); });
}

int Verifier::read(std::uint64_t at, os::Buffers out, os::Wait wait) const noexcept {
  const std::uint64_t end = at + os::bytes_in(out);
  // A guest may touch its buffers meanwhile, or give one twice. So only a second read, into memory
  // of our own, can tell that blocks are damaged.
  if ((at | end) % kBlockBytes == 0) {
    if (const int cause = read_blocks(at, out, wait); cause != kDamaged) return cause;
  }
  BufferCursor cursor{out};
  std::vector<std::byte> blocks;
  while (at < end) {
    const BlockIndex first = block_at(at);
    const std::uint64_t stop = std::min(end, start_of(first + kBlocksComparedAtOnce));
    blocks.resize(start_of(blocks_for(stop) - first));
    if (const int cause = read_and_repair(first, blocks, wait)) return cause;
    cursor.copy_from(&blocks[at % kBlockBytes], stop - at);
    at = stop;
  }
  return 0;
}

}  // namespace lamella::block
