#include "block/sum_tree.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>

namespace lamella::block {
namespace {

struct SumTreeHeader {
  std::uint64_t magic = 0x4853484c454d414c;  // "LAMELHSH"
  std::uint32_t version = 1;
  // Not a single bit, so that a flipped one cannot set it.
  std::uint32_t closed = 0;

  bool operator==(const SumTreeHeader&) const = default;
};
constexpr SumTreeHeader kClosedHeader{.closed = UINT32_MAX};

// A node is 16 checksums or 32 children. The header takes the place of the first.
constexpr std::uint64_t kNodeBytes = 128;
constexpr unsigned kSumLeafBits = 4;
constexpr unsigned kChildBits = 5;
constexpr unsigned kRootShift = kSumLeafBits + 5 * kChildBits;
constexpr std::uint32_t kRootNode = 1;
constexpr BlockIndex kSumsInLeaf = 1U << kSumLeafBits;
constexpr BlockIndex kSumsInParent = kSumsInLeaf << kChildBits;
static_assert(kMaxBlocks >> kRootShift < 1U << kChildBits);

constexpr std::size_t kKnownParents = 1024;
constexpr std::uint64_t kSmallestSumMapping = std::uint64_t{1} << 20;
constexpr std::array<std::byte, 32768> kLargestGrowth{};

std::uint64_t place_of_child(std::uint64_t parent, BlockIndex block, unsigned shift) {
  return parent * kNodeBytes + (block >> shift) % (1U << kChildBits) * sizeof(std::uint32_t);
}

std::uint64_t place_of_sum(std::uint64_t leaf, BlockIndex block) {
  return leaf * kNodeBytes + block % kSumsInLeaf * sizeof(Sum);
}

// Calls visit(block, part) for each part of `sums` that lies between multiples of `unit`.
template <typename Span, typename Visit>
int for_each_part(BlockIndex block, Span sums, BlockIndex unit, Visit visit) {
  while (!sums.empty()) {
    const std::size_t count = std::min(sums.size(), unit - block % unit);
    if (const int cause = visit(block, sums.first(count))) return cause;
    block += count;
    sums = sums.subspan(count);
  }
  return 0;
}

}  // namespace

bool SumTree::is_in(os::File& file) {
  SumTreeHeader found;
  return file.read_bytes(0, std::as_writable_bytes(std::span{&found, 1})) == 0 &&
         found.magic == SumTreeHeader{}.magic && found.version == SumTreeHeader{}.version;
}

SumTree::SumTree(std::shared_ptr<os::File> file, os::Access access)
    : file_(std::move(file)),
      access_(access),
      file_bytes_(file_->size() / kNodeBytes * kNodeBytes),
      used_bytes_(file_bytes_) {
  map();
}

void SumTree::map() noexcept {
  if (file_bytes_ <= mapped_bytes_) return;
  mapped_bytes_ = std::bit_ceil(std::max(file_bytes_, kSmallestSumMapping));
  window_ = file_->map(0, mapped_bytes_, access_);
}

int SumTree::load(std::uint64_t at, void* out, std::size_t bytes) const noexcept {
  if (window_ && window_->load(at, out, bytes)) return 0;
  return file_->read_bytes(at, {static_cast<std::byte*>(out), bytes});
}

int SumTree::store(std::uint64_t at, const void* in, std::size_t bytes) noexcept {
  if (window_ && window_->store(at, in, bytes)) return 0;
  return file_->write_bytes(at, {static_cast<const std::byte*>(in), bytes});
}

// A child is always made after its parent, so anything else is damage.
bool SumTree::can_be_child(Node child, Node parent) const noexcept {
  return child > parent && child < used_bytes_ / kNodeBytes;
}

int SumTree::find_child(Node parent, BlockIndex block, unsigned shift, Node& child) const noexcept {
  if (const int cause = load(place_of_child(parent, block, shift), &child, sizeof child)) {
    return cause;
  }
  if (!can_be_child(child, parent)) child = 0;
  return 0;
}

int SumTree::get(BlockIndex first, std::span<Sum> out, os::Wait wait) const noexcept {
  std::ranges::fill(out, 0);
  if (used_bytes_ <= kRootNode * kNodeBytes) return 0;
  return for_each_part(first, out, kSumsInParent, [&](BlockIndex block, std::span<Sum> part) {
    Node node = kRootNode;
    for (unsigned shift = kRootShift; node != 0 && shift > kSumLeafBits; shift -= kChildBits) {
      if (const int cause = find_child(node, block, shift, node)) return cause;
    }
    return node == 0 ? 0 : read_leaves(node, block, part, wait);
  });
}

// The two lowest levels are nearly all of the file, and may have left the cache. A fault in the
// mapping would stop the worker until the device had answered, and would read nothing ahead.
int SumTree::read_leaves(Node parent, BlockIndex first, std::span<Sum> out,
                         os::Wait wait) const noexcept {
  std::array<Node, 1U << kChildBits> leaves{};
  if (const int cause =
          file_->read_bytes(parent * kNodeBytes, std::as_writable_bytes(std::span{leaves}), wait)) {
    return cause;
  }
  const auto leaf_of = [&](BlockIndex block) {
    const Node leaf = leaves[block % kSumsInParent / kSumsInLeaf];
    return can_be_child(leaf, parent) ? leaf : 0;
  };
  const BlockIndex end = first + out.size();
  for (BlockIndex block = first, stop = 0; block < end; block = stop) {
    stop = next_boundary(block, kSumsInLeaf);
    if (leaf_of(block) == 0) continue;
    // The leaves of a sequential write lie side by side, and take one call.
    while (stop < end && leaf_of(stop) == leaf_of(stop - 1) + 1) stop += kSumsInLeaf;
    const auto part =
        std::as_writable_bytes(out.subspan(block - first, std::min(stop, end) - block));
    if (const int cause = file_->read_bytes(place_of_sum(leaf_of(block), block), part, wait))
      return cause;
  }
  return 0;
}

// By writing zeros, since a store into a hole fails on a full file system.
int SumTree::grow() noexcept {
  const std::uint64_t bytes =
      std::clamp<std::uint64_t>(std::bit_floor(file_bytes_ / 4), kPageBytes, kLargestGrowth.size());
  if (const int cause = file_->write_bytes(file_bytes_, std::span{kLargestGrowth}.first(bytes))) {
    return cause;
  }
  file_bytes_ += bytes;
  map();
  return 0;
}

int SumTree::make_child(Node parent, BlockIndex block, unsigned shift, Node& child) noexcept {
  if (const int cause = find_child(parent, block, shift, child); cause != 0 || child != 0) {
    return cause;
  }
  if (const int cause = used_bytes_ == file_bytes_ ? grow() : 0) return cause;
  child = static_cast<Node>(used_bytes_ / kNodeBytes);
  used_bytes_ += kNodeBytes;
  return store(place_of_child(parent, block, shift), &child, sizeof child);
}

int SumTree::make_leaf(BlockIndex block, Node& leaf) noexcept {
  if (used_bytes_ <= kRootNode * kNodeBytes) {
    if (const int cause = grow()) return cause;
    if (const int cause = write_header(false)) return cause;
    used_bytes_ = (kRootNode + 1) * kNodeBytes;
  }
  parents_.resize(kKnownParents);
  const auto index = static_cast<std::uint32_t>(block >> (kSumLeafBits + kChildBits));
  KnownParent& known = parents_[index % kKnownParents];
  if (known.node == 0 || known.index != index) {
    Node node = kRootNode;
    for (unsigned shift = kRootShift; shift > kSumLeafBits; shift -= kChildBits) {
      if (const int cause = make_child(node, block, shift, node)) return cause;
    }
    known = {index, node};
  }
  return make_child(known.node, block, kSumLeafBits, leaf);
}

int SumTree::write_header(bool closed) noexcept {
  const SumTreeHeader header = closed ? kClosedHeader : SumTreeHeader{};
  return file_->write_bytes(0, std::as_bytes(std::span{&header, 1}));
}

int SumTree::forget_unless_closed() noexcept {
  if (file_bytes_ == 0) return 0;
  SumTreeHeader found;
  if (const int cause = load(0, &found, sizeof found)) return cause;
  if (found == kClosedHeader) return 0;
  if (const int cause = begin_changes()) return cause;
  // A page stays, since an empty file counts as needing no sync.
  if (const int cause = file_->resize(kPageBytes)) return cause;
  file_bytes_ = kPageBytes;
  used_bytes_ = (kRootNode + 1) * kNodeBytes;
  return file_->write_bytes(kNodeBytes, std::span{kLargestGrowth}.first(kPageBytes - kNodeBytes));
}

// Also if the mark seems to be gone: whoever took it away may have died before its sync.
int SumTree::begin_changes() noexcept {
  if (is_changing_) return 0;
  if (file_bytes_ > 0) {
    if (const int cause = write_header(false)) return cause;
    if (const int cause = sync()) return cause;
  }
  is_changing_ = true;
  return 0;
}

int SumTree::clear(const Extent& extent) noexcept {
  if (const int cause = begin_changes()) return cause;
  static constexpr std::array<Sum, kSumsInLeaf> kUnknown{};
  for (BlockIndex block = extent.first; block < extent.end;) {
    const BlockIndex count = std::min(extent.end, next_boundary(block, kSumsInLeaf)) - block;
    if (const int cause = set(block, std::span{kUnknown}.first(count))) return cause;
    block += count;
  }
  return 0;
}

int SumTree::set(BlockIndex first, std::span<const Sum> sums) noexcept {
  return for_each_part(first, sums, kSumsInLeaf, [&](BlockIndex block, std::span<const Sum> part) {
    Node leaf = 0;
    const int cause = make_leaf(block, leaf);
    if (cause == ENOSPC || cause == EDQUOT) return 0;
    return cause != 0 ? cause : store(place_of_sum(leaf, block), part.data(), part.size_bytes());
  });
}

int SumTree::sync() noexcept {
  if (sync_failure_ == 0 && file_bytes_ > 0) sync_failure_ = file_->sync();
  return sync_failure_;
}

void SumTree::close() noexcept {
  is_changing_ = false;
  if (file_bytes_ > 0) (void)write_header(true);
}

}  // namespace lamella::block
