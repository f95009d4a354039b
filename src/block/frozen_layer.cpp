#include "block/frozen_layer.h"

#include <algorithm>

#include "os/error.h"

namespace lamella::block {

FrozenLayer::FrozenLayer(Layer files) : Layer(std::move(files)), header_(read_header(*map, id)) {
  if (header_.sealed == 0) {
    fail(ErrorCode::damaged, "layer {} was never sealed; restore it from a backup", id);
  }
}

int TableCursor::run_at(BlockIndex first, BlockIndex limit, Extent& run) {
  const MapHeader& header = layer_->header();
  run = {first, limit, BlockState::inherited};
  if (first >= header.end_block) return 0;
  if (first < header.first_block) {
    run.end = std::min(limit, header.first_block);
    return 0;
  }
  if (first < first_ || first >= end_) {
    if (const int cause = find_page(first)) return cause;
  }
  const auto extents = page_->extents();
  const Extent next = std::ranges::upper_bound(extents, first, {}, &StoredExtent::end)->extent();
  if (next.first <= first) run.state = next.state;
  run.end = std::min(limit, next.first <= first ? next.end : next.first);
  return 0;
}

// Loads the first page that ends after the block.
int TableCursor::find_page(BlockIndex block) {
  if (!page_) page_ = std::make_unique<TablePage>();
  const bool onward = end_ != 0 && block >= end_;
  std::uint64_t low = onward ? next_page_ : 0;
  std::uint64_t high = layer_->header().pages();
  // A walk mostly wants the very next page.
  std::uint64_t probe = onward ? low : high / 2;
  first_ = end_ = 0;
  for (; low < high; probe = low + (high - 1 - low) / 2) {
    if (const int cause = read_page(*layer_->map, layer_->header(), probe, *page_, wait_)) {
      return cause;
    }
    const auto extents = page_->extents();
    if (extents.back().end() <= block) {
      low = probe + 1;
    } else if (probe == low || extents.front().first <= block) {
      first_ = std::min<BlockIndex>(block, extents.front().first);
      end_ = extents.back().end();
      next_page_ = probe + 1;
      return 0;
    } else {
      high = probe + 1;
    }
  }
  return EBADMSG;  // The header promised an extent that ends after this block.
}

}  // namespace lamella::block
