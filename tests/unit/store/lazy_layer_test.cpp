#include "layers/lazy_layer.h"

#include <gtest/gtest.h>

#include <random>

#include "block/flatten.h"
#include "os/posix_storage.h"
#include "os/tool.h"

namespace lamella::layers {
namespace {

using block::BlockIndex;
using block::kBlockBytes;

constexpr BlockIndex kLazyBlocks = 24;

std::string block_numbered(BlockIndex block) {
  return std::string(kBlockBytes, static_cast<char>(block + 1));
}

// A real file in memory that remembers what was synced, and tells of each call.
class WatchedFile final : public os::File {
 public:
  std::string now() const {
    std::string bytes(size(), '\0');
    EXPECT_EQ(file_->read_bytes(0, std::as_writable_bytes(std::span{bytes})), 0);
    return bytes;
  }

  int read(std::uint64_t at, os::Buffers out, os::Wait wait) noexcept override {
    ++read_count;
    if (before_read) std::exchange(before_read, {})();
    return file_->read(at, out, wait);
  }
  int write(std::uint64_t at, os::Buffers in) noexcept override {
    return changed(file_->write(at, in));
  }
  int punch(std::uint64_t at, std::uint64_t bytes) noexcept override {
    return changed(file_->punch(at, bytes));
  }
  int resize(std::uint64_t bytes) noexcept override { return changed(file_->resize(bytes)); }
  int write_back(std::uint64_t, std::uint64_t) noexcept override { return 0; }
  int sync() noexcept override {
    if (fails_to_sync) return EIO;
    synced = now();
    return changed(0);
  }
  std::uint64_t size() const noexcept override { return file_->size(); }
  void set_readahead(os::Readahead) noexcept override {}
  std::unique_ptr<os::Window> map(std::uint64_t at, std::size_t bytes,
                                  os::Access access) noexcept override {
    return file_->map(at, bytes, access);
  }

  std::string synced;
  int read_count = 0;
  bool fails_to_sync = false;
  std::function<void()> after_change;
  std::function<void()> before_read;

 private:
  int changed(int cause) const {
    if (after_change) after_change();
    return cause;
  }

  std::shared_ptr<os::File> file_ = os::make_posix_file(os::memory_file());
};

class Lazy : public testing::Test {
 protected:
  Lazy() {
    const block::Layer files{1, data, os::make_posix_file(os::memory_file())};
    block::FrozenMapWriter map{files};
    map.add({0, kLazyBlocks, block::BlockState::data});
    map.seal();
    frozen = std::make_shared<const block::FrozenLayer>(files);
    layer.emplace(frozen, sums, presence);
    reader.emplace(data, *presence);
  }

  void put(BlockIndex block) {
    const std::string bytes = block_numbered(block);
    layer->put(block, std::as_bytes(std::span{bytes}));
  }
  void evict(BlockIndex first, BlockIndex end) {
    EXPECT_TRUE(layer->evict(first, end, [] { return true; }));
  }
  // Whether it is present. It must then be right.
  bool reads(BlockIndex block) {
    std::string bytes(kBlockBytes, 'x');
    const int cause =
        reader->read_bytes(block::start_of(block), std::as_writable_bytes(std::span{bytes}));
    EXPECT_TRUE(cause == block::kAbsent || bytes == block_numbered(block)) << block;
    return cause == 0;
  }

  std::shared_ptr<WatchedFile> data = std::make_shared<WatchedFile>();
  std::shared_ptr<WatchedFile> sums = std::make_shared<WatchedFile>();
  std::shared_ptr<WatchedFile> presence = std::make_shared<WatchedFile>();
  std::shared_ptr<const block::FrozenLayer> frozen;
  std::optional<LazyLayer> layer;
  std::optional<block::PartialFile> reader;
};

TEST_F(Lazy, ANewLayerOpensWithoutALookAtEachBlock) {
  EXPECT_EQ(sums->read_count, 1);  // Its header.
  EXPECT_FALSE(reads(0));
}

TEST_F(Lazy, NoPowerCutLeavesAChecksumWithoutItsBlock) {
  std::size_t claims = 0;
  data->after_change = sums->after_change = [&] {
    for (const std::string& listed : {sums->synced, sums->now()}) {
      for (std::size_t at = 16; at < listed.size(); at += sizeof(block::Sum)) {
        if (listed.substr(at, sizeof(block::Sum)) == std::string(sizeof(block::Sum), '\0'))
          continue;
        const BlockIndex block = (at - 16) / sizeof(block::Sum);
        for (const std::string& kept : {data->synced, data->now()}) {
          EXPECT_TRUE(kept.size() > block::start_of(block) &&
                      kept.substr(block::start_of(block), kBlockBytes) == block_numbered(block));
        }
        ++claims;
      }
    }
  };
  std::mt19937_64 random{1};
  for (int step = 0; step < 200 && !HasFailure(); ++step) {
    const BlockIndex block = random() % kLazyBlocks;
    const std::uint64_t choice = random() % 8;
    if (choice == 0) evict(block, block + 1 + random() % 4);
    if (choice == 1) layer->sync();
    if (choice > 1) put(block);
  }
  EXPECT_GT(claims, 0U);
}

TEST_F(Lazy, AnotherDaemonKeepsOnlyWhatWasSynced) {
  put(1);
  layer->sync();
  put(2);
  EXPECT_TRUE(reads(1) && reads(2) && !reads(3));
  layer.emplace(frozen, sums, presence);
  EXPECT_TRUE(reads(1) && !reads(2));
}

TEST_F(Lazy, AFailedSyncTakesItsBlocksBack) {
  put(1);
  data->fails_to_sync = true;
  EXPECT_THROW(layer->sync(), std::exception);
  EXPECT_FALSE(reads(1));
}

TEST_F(Lazy, AReadThatAnEvictionOvertakesIsNotServed) {
  put(5);
  data->before_read = [&] { evict(5, 6); };
  EXPECT_FALSE(reads(5));
}

TEST_F(Lazy, AMappingShowsNoAbsentBlock) {
  put(0);
  const auto window = reader->map(0, block::start_of(kLazyBlocks), os::Access::read_only);
  char byte = 0;
  EXPECT_TRUE(window->load(0, &byte, 1));
  EXPECT_FALSE(window->load(kBlockBytes, &byte, 1));
  evict(0, 1);
  EXPECT_FALSE(window->load(0, &byte, 1));
}

}  // namespace
}  // namespace lamella::layers
