#include "store/index_writer.h"

#include "os/encoding.h"
#include "os/libraries/digest.h"
#include "store/parallel.h"

namespace lamella::store {
namespace {

// A leaf then covers up to 1 GiB, in about 1 MiB.
constexpr std::size_t kFullLeafFrames = 16384;
constexpr std::size_t kFullLeafRuns = 65536;
// Every lookup needs the root, so it must not grow much larger than a leaf.
constexpr std::size_t kMostExtentsInRoot = 131072;

void add_extent(std::vector<IndexExtent>& extents, const IndexRun& run) {
  const IndexExtent next{run.first, run.first + run.count, run.frame != IndexRun::kZeros ? 1U : 0U};
  if (!extents.empty() && extents.back().end == next.first &&
      extents.back().is_data == next.is_data) {
    extents.back().end = next.end;
  } else if (extents.size() <= kMostExtentsInRoot) {
    extents.push_back(next);
  }
}

}  // namespace

void IndexWriter::add_zeros(const block::Extent& extent) {
  add({static_cast<std::uint32_t>(extent.first), static_cast<std::uint32_t>(extent.count())});
}

void IndexWriter::add_data(const block::Extent& extent, const Hash& frame, std::uint32_t slot,
                           const FramePlace& place) {
  const auto [known, added] =
      frame_numbers_.try_emplace(frame, static_cast<std::uint32_t>(leaf_.frames.size()));
  if (added) {
    leaf_.frames.push_back(frame);
    places_.frames.push_back({places_.number_of(place.pack), place.offset, place.length});
  }
  add({static_cast<std::uint32_t>(extent.first), static_cast<std::uint32_t>(extent.count()),
       known->second, slot});
}

void IndexWriter::add(const IndexRun& run) {
  IndexRun* last = leaf_.runs.empty() ? nullptr : &leaf_.runs.back();
  if (last != nullptr && last->end() == run.first && last->frame == run.frame &&
      (run.frame == IndexRun::kZeros || last->slot + last->count == run.slot)) {
    last->count += run.count;
  } else {
    leaf_.runs.push_back(run);
  }
}

bool IndexWriter::leaf_is_full() const {
  return leaf_.frames.size() >= kFullLeafFrames || leaf_.runs.size() >= kFullLeafRuns;
}

std::vector<std::string> IndexWriter::write_leaf(bool last, PackWriter* new_packs) {
  const Page leaf = std::exchange(leaf_, {});
  const Places places = std::exchange(places_, {});
  frame_numbers_.clear();

  const bool is_first = root_.children.empty();
  const bool is_root = last && is_first;
  const auto number = static_cast<std::uint32_t>(is_root ? 0 : root_.children.size() + 1);
  if (is_first && hold_ != nullptr) layer_.id = hold_->fresh_id();
  if (new_packs != nullptr) new_packs->close_pack();

  std::vector<std::string> refused;
  const auto confirm = [&] {
    if (hold_ == nullptr) return;
    std::set<std::string> packs;
    for (const std::string& pack : places.packs) packs.insert(pack_key(layer_.tenant, pack));
    for (const std::string& unit : hold_->rely_on(packs, Hold::Purpose::building)) {
      refused.push_back(Unit::of(unit)->id);
    }
  };
  std::string bytes = encode(leaf);
  const auto write = [&] {
    // Only if absent, so that a put which timed out cannot land after a repack's.
    link_.put(places_key(layer_, number), encode(places), Condition::absent());
    if (new_packs != nullptr) new_packs->flush();
    link_.put(page_key(layer_, number), bytes);
  };
  if (is_first) {
    // The first leaf does not wait for the answer. After a refusal the next try takes another id,
    // and nothing ever refers to this one.
    together(link_, {write, confirm});
  } else {
    confirm();
    if (refused.empty()) write();
  }
  if (!refused.empty()) {
    if (new_packs != nullptr) new_packs->flush();
    return refused;
  }

  root_.children.push_back({leaf.runs.front().first,
                            static_cast<std::uint32_t>(leaf.runs.back().end()), os::sha256(bytes)});
  for (const IndexRun& run : leaf.runs) {
    if (run.frame != IndexRun::kZeros) layer_.data_bytes += block::start_of(run.count);
    add_extent(root_.extents, run);
  }
  if (last && root_.extents.size() > kMostExtentsInRoot) root_.extents.clear();
  if (last && !is_root) link_.put(page_key(layer_, 0), bytes = encode(root_));
  layer_.root_hash = to_hex(os::sha256(bytes));
  return {};
}

}  // namespace lamella::store
