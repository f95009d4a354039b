#pragma once
#include "block/layer.h"
#include "block/map_format.h"

namespace lamella::block {

// A layer that never changes again. It keeps only its header in memory, whatever it holds.
// Threads: any number.
class FrozenLayer : public Layer {
 public:
  // Reads the header. Throws Error.
  explicit FrozenLayer(Layer files);
  FrozenLayer(Layer files, const MapHeader& header) : Layer(std::move(files)), header_(header) {}

  const MapHeader& header() const { return header_; }
  bool empty() const { return header_.extents == 0; }

 private:
  MapHeader header_;
};

// Looks blocks up in a frozen layer's table, holding one page of it.
class TableCursor {
 public:
  TableCursor(const FrozenLayer& layer, os::Wait wait) : layer_(&layer), wait_(wait) {}

  // Finds blocks from `first` that share its state, up to `limit` at most. Returns an errno or 0.
  [[nodiscard]] int run_at(BlockIndex first, BlockIndex limit, Extent& run);

 private:
  int find_page(BlockIndex block);

  const FrozenLayer* layer_;
  os::Wait wait_;
  std::unique_ptr<TablePage> page_;
  // The page answers for blocks in [first_, end_).
  BlockIndex first_ = 0;
  BlockIndex end_ = 0;
  std::uint64_t next_page_ = 0;
};

}  // namespace lamella::block
