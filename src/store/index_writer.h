#pragma once
#include <unordered_map>

#include "store/index_format.h"
#include "store/layout.h"
#include "store/pack.h"

namespace lamella::store {

// Writes the index of a new stored layer, a leaf at a time. Calls throw Error.
class IndexWriter {
 public:
  IndexWriter(Link link, Hold& hold, const std::string& tenant)
      : link_(std::move(link)), hold_(hold), layer_{hold.fresh_id(), tenant} {}

  // In rising order.
  void add_zeros(const block::Extent& extent);
  void add_data(const block::Extent& extent, const Hash& frame, std::uint32_t slot,
                const FramePlace& place);

  bool leaf_is_full() const;
  // Its own packs must be in the store by now. If others cannot be relied on, it drops the leaf and
  // returns their ids. After the last leaf, the layer is whole.
  std::vector<std::string> write_leaf(bool last);
  // But for its content.
  const StoredLayer& layer() const { return layer_; }

 private:
  void add(const IndexRun& run);

  Link link_;
  Hold& hold_;
  StoredLayer layer_;
  Page root_;
  Page leaf_;
  Places places_;
  std::unordered_map<Hash, std::uint32_t, ByPrefix> frame_numbers_;
};

}  // namespace lamella::store
