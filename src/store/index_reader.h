#pragma once
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "store/index_format.h"
#include "store/layout.h"
#include "store/link.h"
#include "store/pack.h"

namespace lamella::store {

// A page whose hash has been checked, with its places if it is a leaf.
struct LoadedPage {
  // Identifies the page in the cache. It is the object's key joined with its hash.
  std::string key;
  std::string tenant;
  Page page;
  Places places;
};

// Blocks that are zeros, or that follow each other in one frame.
struct Piece {
  block::Extent extent;
  std::shared_ptr<const LoadedPage> leaf;
  std::uint32_t frame = 0;
  std::uint32_t slot = 0;

  // These two are valid only for a piece that is not zeros.
  const Hash& frame_id() const { return leaf->page.frames[frame]; }
  FramePlace place() const;
};

// Looks blocks up in stored layers, through a cache of bounded size. Calls throw Error. Threads:
// any.
class IndexReader {
 public:
  using Visit = std::function<void(const Piece&)>;
  using VisitExtent = std::function<void(const block::Extent&)>;

  // Visits the pieces that the stack has in [first, end), in rising order. Blocks that no layer
  // covers are skipped.
  void resolve(const Link& link, std::span<const StoredLayer> stack, block::BlockIndex first,
               block::BlockIndex end, const Visit& visit);
  // Visits which blocks the layer has as data and which as zeros, in rising order. Of a large layer
  // it reads only the root, if that lists them.
  void visit_extents(const Link& link, const StoredLayer& layer, const VisitExtent& visit);
  // Loads the root pages of these layers into the cache, all at once.
  void load_roots(const Link& link, std::span<const StoredLayer> layers);
  // Drops a page from the cache, because a repack may have changed its places.
  void forget(const LoadedPage& page);
  void forget_all();

 private:
  using Pages = std::list<std::shared_ptr<const LoadedPage>>;

  void visit_layer(const Link& link, const StoredLayer& layer, block::BlockIndex first,
                   block::BlockIndex end, const Visit& visit);
  std::shared_ptr<const LoadedPage> load(const Link& link, const StoredLayer& layer,
                                         std::uint32_t number, const std::string& hash);
  void drop(Pages::iterator page);

  std::mutex mutex_;
  // The most recently used first.
  Pages pages_;
  std::unordered_map<std::string, Pages::iterator> by_key_;
  std::size_t bytes_ = 0;
};

}  // namespace lamella::store
