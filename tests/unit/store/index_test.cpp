// What a pull learns from the index of a layer with many leaves, and how much of it that reads.
#include <gtest/gtest.h>

#include <random>

#include "shared_store.h"
#include "store/bytes.h"
#include "store/compression.h"
#include "store/index_reader.h"
#include "store/index_writer.h"

namespace lamella::store {
namespace {

using block::BlockState;
using block::Extent;
using Extents = std::vector<Extent>;

void append_merged(Extents& extents, const Extent& next) {
  const bool touches =
      !extents.empty() && extents.back().end == next.first && extents.back().state == next.state;
  touches ? void(extents.back().end = next.end) : extents.push_back(next);
}

class Index : public testing::Test {
 protected:
  // Random runs of data, zeros and gaps. Extents go on across frames and leaves.
  Extents write(int leaves, int runs_per_leaf) {
    IndexWriter writer{link, "ab-1", ""};
    Extents written;
    block::BlockIndex at = 0;
    for (int leaf = 1; leaf <= leaves; ++leaf) {
      for (int run = 0; run < runs_per_leaf; ++run) {
        at += random() % 3 == 0 ? random() % 1000 : 0;
        const Extent extent{at, at + 1 + random() % kFrameBlocks,
                            random() % 4 == 0 ? BlockState::zero : BlockState::data};
        extent.state == BlockState::zero ? writer.add_zeros(extent)
                                         : writer.add_data(extent, {}, 0, {"ab-2", 16, 100});
        append_merged(written, extent);
        at = extent.end;
      }
      writer.write_leaf(leaf == leaves);
    }
    layer = writer.layer();
    return written;
  }

  Extents pulled() {
    Extents found;
    IndexReader{}.visit_extents(link, layer, [&](const Extent& one) { append_merged(found, one); });
    return found;
  }

  void remove_leaves() {
    std::erase_if(shared.objects, [&](const auto& one) { return one.first != page_key(layer, 0); });
  }

  std::mt19937_64 random{1};
  test::SharedStore shared;
  test::Fate fate;
  std::unique_ptr<Backend> backend = test::connect_to_shared(shared, nullptr, fate);
  Traffic traffic;
  Link link{*backend, traffic, {}, false};
  StoredLayer layer;
};

TEST_F(Index, APullOfALargeLayerNeedsOnlyItsRoot) {
  const Extents written = write(20, 50);
  remove_leaves();
  EXPECT_EQ(pulled(), written);
}

TEST_F(Index, APullOfASmallLayerReadsItsLeaves) {
  const Extents written = write(3, 50);
  EXPECT_EQ(pulled(), written);
  remove_leaves();
  EXPECT_THROW(pulled(), Damaged);
}

TEST_F(Index, TheRootOfAScatteredLayerStaysSmall) {
  const Extents written = write(10, 25000);
  EXPECT_LT(shared.objects.at(page_key(layer, 0)).bytes.size(), 1000U);
  EXPECT_EQ(pulled(), written);
}

// The first release reads a page in this way, and its hosts may share the store.
TEST_F(Index, ARootReadsAsBeforeToThoseWhoIgnoreItsExtents) {
  write(20, 50);
  const std::string root = shared.objects.at(page_key(layer, 0)).bytes;
  const std::string body = decompress(root.substr(sizeof(ObjectHeader)), 1 << 20);
  ByteReader reader{body};
  EXPECT_EQ(reader.read_list<IndexChild>().size(), 20U);
  EXPECT_EQ(reader.rest(), std::string(8, '\0'));
}

TEST_F(Index, ExtentsMustBeInOrderAndEndWithTheLastLeaf) {
  const auto root_with = [](std::vector<IndexExtent> extents) {
    return encode(Page{.children = {{0, 10}}, .extents = std::move(extents)});
  };
  const std::string sound = root_with({{0, 4, 1}, {4, 10, 0}});
  EXPECT_EQ(decode_page(sound).extents.size(), 2U);
  for (std::size_t size = root_with({}).size() + 1; size < sound.size(); ++size)
    EXPECT_THROW(decode_page(sound.substr(0, size)), Malformed) << size;
  for (const auto& extents : std::vector<std::vector<IndexExtent>>{
           {{0, 9}}, {{0, 11}}, {{10, 10}}, {{0, 10, 2}}, {{0, 5}, {4, 10}}}) {
    EXPECT_THROW(decode_page(root_with(extents)), Malformed);
  }
}

}  // namespace
}  // namespace lamella::store
