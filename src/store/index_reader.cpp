#include "store/index_reader.h"

#include <algorithm>

#include "os/encoding.h"
#include "os/libraries/digest.h"
#include "store/parallel.h"

namespace lamella::store {
namespace {

using block::BlockIndex;

// Enough for the indexes of some 40 GiB.
constexpr std::size_t kIndexCacheBytes = std::size_t{48} << 20;
constexpr std::size_t kLeavesAtOnce = 8;

std::size_t bytes_in(const LoadedPage& loaded) {
  return 512 + loaded.page.children.size() * sizeof(IndexChild) +
         loaded.page.frames.size() * (sizeof(Hash) + sizeof(Places::Entry)) +
         loaded.page.runs.size() * sizeof(IndexRun) +
         loaded.page.extents.size() * sizeof(IndexExtent) + loaded.places.packs.size() * 96;
}

void visit_leaf(const std::shared_ptr<const LoadedPage>& leaf, BlockIndex first, BlockIndex end,
                const IndexReader::Visit& visit) {
  const auto& runs = leaf->page.runs;
  Piece piece{.leaf = leaf};
  for (auto run = std::ranges::upper_bound(runs, first, {}, &IndexRun::end);
       run != runs.end() && run->first < end; ++run) {
    piece.extent = {
        std::max<BlockIndex>(first, run->first), std::min(end, run->end()),
        run->frame == IndexRun::kZeros ? block::BlockState::zero : block::BlockState::data};
    piece.frame = run->frame;
    piece.slot = run->slot + static_cast<std::uint32_t>(piece.extent.first - run->first);
    visit(piece);
  }
}

}  // namespace

FramePlace Piece::place() const {
  const Places::Entry& entry = leaf->places.frames[frame];
  return {leaf->places.packs[entry.pack], entry.offset, entry.length};
}

void IndexReader::resolve(const Link& link, std::span<const StoredLayer> stack, BlockIndex first,
                          BlockIndex end, const Visit& visit) {
  if (stack.empty() || first >= end) return;
  const auto beneath = stack.first(stack.size() - 1);
  visit_layer(link, stack.back(), first, end, [&](const Piece& piece) {
    resolve(link, beneath, first, piece.extent.first, visit);
    visit(piece);
    first = piece.extent.end;
  });
  resolve(link, beneath, first, end, visit);
}

void IndexReader::visit_extents(const Link& link, const StoredLayer& layer,
                                const VisitExtent& visit) {
  const auto root = load(link, layer, 0, layer.root_hash);
  // A few leaves take a single round trip now, and would each take one at their first read.
  if (root->page.extents.empty() || root->page.children.size() <= kLeavesAtOnce) {
    visit_layer(link, layer, 0, block::kMaxBlocks,
                [&](const Piece& piece) { visit(piece.extent); });
    return;
  }
  for (const auto& [first, end, is_data] : root->page.extents)
    visit({first, end, is_data != 0 ? block::BlockState::data : block::BlockState::zero});
}

void IndexReader::load_roots(const Link& link, std::span<const StoredLayer> layers) {
  in_parallel(layers.size(), link.width(kSmallCallsAtOnce),
              [&](std::size_t i) { load(link, layers[i], 0, layers[i].root_hash); });
}

void IndexReader::visit_layer(const Link& link, const StoredLayer& layer, BlockIndex first,
                              BlockIndex end, const Visit& visit) {
  const auto root = load(link, layer, 0, layer.root_hash);
  visit_leaf(root, first, end, visit);
  const auto& children = root->page.children;
  auto at = static_cast<std::size_t>(
      std::ranges::upper_bound(children, first, {}, &IndexChild::end) - children.begin());
  const auto stop = static_cast<std::size_t>(
      std::ranges::lower_bound(children, end, {}, &IndexChild::first) - children.begin());
  while (at < stop) {
    std::vector<std::shared_ptr<const LoadedPage>> leaves(
        std::min(stop - at, link.width(kLeavesAtOnce)));
    const auto load_leaf = [&](std::size_t child) {
      return load(link, layer, static_cast<std::uint32_t>(child + 1), to_hex(children[child].hash));
    };
    in_parallel(leaves.size(), leaves.size(), [&](std::size_t i) {
      try {
        leaves[i] = load_leaf(at + i);
      } catch (const Damaged&) {  // NOLINT(bugprone-empty-catch): it fails below, in its turn.
      }
    });
    for (const auto& leaf : leaves) {
      visit_leaf(leaf ? leaf : load_leaf(at), std::max<BlockIndex>(first, children[at].first),
                 std::min<BlockIndex>(end, children[at].end), visit);
      ++at;
    }
  }
}

std::shared_ptr<const LoadedPage> IndexReader::load(const Link& link, const StoredLayer& layer,
                                                    std::uint32_t number, const std::string& hash) {
  const std::string key = page_key(layer, number);
  std::unique_lock lock{mutex_};
  if (const auto known = by_key_.find(key + hash); known != by_key_.end()) {
    pages_.splice(pages_.begin(), pages_, known->second);
    return pages_.front();
  }
  lock.unlock();

  const auto loaded = std::make_shared<LoadedPage>(LoadedPage{key + hash, layer.tenant});
  // Only a root with children has no places, so they are asked for before the page tells.
  std::string bytes;
  std::optional<Object> stored_places;
  together(link, {[&] { bytes = link.require(key); },
                  [&] { stored_places = link.get(places_key(layer, number)); }});
  loaded->page = link.decode(key, [&] {
    expect_well_formed(to_hex(os::sha256(bytes)) == hash);
    Page page = decode_page(bytes);
    expect_well_formed(number == 0 || page.children.empty());
    return page;
  });
  if (loaded->page.children.empty()) {
    if (!stored_places) link.fail_as_missing(places_key(layer, number));
    loaded->places = link.decode(places_key(layer, number), [&] {
      Places places = decode_places(stored_places->bytes);
      expect_well_formed(places.frames.size() == loaded->page.frames.size());
      return places;
    });
  }

  lock.lock();
  if (const auto known = by_key_.find(loaded->key); known != by_key_.end()) drop(known->second);
  pages_.push_front(loaded);
  by_key_.emplace(loaded->key, pages_.begin());
  bytes_ += bytes_in(*loaded);
  while (bytes_ > kIndexCacheBytes) drop(std::prev(pages_.end()));
  return loaded;
}

void IndexReader::forget(const LoadedPage& page) {
  const std::scoped_lock lock{mutex_};
  const auto known = by_key_.find(page.key);
  if (known != by_key_.end() && known->second->get() == &page) drop(known->second);
}

void IndexReader::forget_all() {
  const std::scoped_lock lock{mutex_};
  while (!pages_.empty()) drop(pages_.begin());
}

void IndexReader::drop(Pages::iterator page) {
  bytes_ -= bytes_in(**page);
  by_key_.erase((*page)->key);
  pages_.erase(page);
}

}  // namespace lamella::store
