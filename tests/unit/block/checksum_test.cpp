#include <gtest/gtest.h>

#include <numeric>

#include "block/flatten.h"
#include "block/verifier.h"
#include "disk_fixture.h"
#include "os/error.h"

namespace lamella::test::one_disk {
namespace {

class Checksums : public Disk {
 protected:
  void flip(const std::string& name, std::uint64_t at) {
    const auto file = machine.open_file(name);
    std::byte byte{};
    ASSERT_EQ(file->read_bytes(at, {&byte, 1}), 0);
    byte ^= std::byte{4};
    ASSERT_EQ(file->write_bytes(at, {&byte, 1}), 0);
  }
  void cut_power() {
    disk.reset();
    machine.contents = machine.contents.after_power_cut(random);
    reopen();
  }
};

TEST_F(Checksums, NoIoModeServesADamagedBlockAndAllServeItsNeighbours) {
  write(0, 1, 8 * kBlockBytes);
  snapshot();
  flip("1.data", 5 * kBlockBytes + 100);
  for (const block::Tuning& tuning :
       {block::Tuning{}, {&queue, true, true}, {&queue, false, false}, {nullptr, true, true}}) {
    for (const bool is_cold : {false, true}) {
      machine.is_cold = [is_cold] { return is_cold; };
      reopen(tuning);
      // Often enough for a block to become hot, and in order, for the read cache.
      for (std::uint64_t i = 0; i < 160; ++i) {
        EXPECT_EQ(run(Operation::read, i % 8 * kBlockBytes, kBlockBytes),
                  i % 8 == 5 ? IoStatus::io_error : IoStatus::ok);
      }
      EXPECT_EQ(run(Operation::read, 5 * kBlockBytes + 2048, 512), IoStatus::io_error);
      EXPECT_EQ(run(Operation::read, 0, 8 * kBlockBytes), IoStatus::io_error);
      EXPECT_EQ(read(4 * kBlockBytes + 512, 512), filled(1, 512));
    }
  }
}

TEST_F(Checksums, OfALayerJustSealedDoNotMakeTheHomeThreadWait) {
  write(500 * kBlockBytes, 1, 40 * kBlockBytes);
  const block::Verifier verifier{
      {}, std::make_shared<block::SumTree>(machine.open_file("1.hash"), os::Access::read_only)};
  Bytes blocks = filled(1, 40 * kBlockBytes);
  const iovec part{blocks.data(), blocks.size()};
  EXPECT_TRUE(verifier.passes(500 * kBlockBytes, {&part, 1}));
  machine.is_cold = [] { return true; };
  EXPECT_FALSE(verifier.passes(500 * kBlockBytes, {&part, 1}));
  std::vector<block::Sum> sums(40);
  EXPECT_EQ(verifier.expected(500, sums, os::Wait::as_needed), 0);
  EXPECT_EQ(sums, std::vector(40, block::sum_of(filled(1))));
}

TEST_F(Checksums, ThatWereSetInOrderAreReadTogetherAndOthersAreStillFound) {
  block::SumTree tree{machine.open_file("1.hash"), os::Access::read_write};
  std::vector<block::Sum> sums(512);
  for (const auto& [first, end] : {std::pair{0, 200}, {300, 400}, {250, 300}, {500, 512}}) {
    std::iota(sums.begin() + first, sums.begin() + end, first + 1);
    ASSERT_EQ(tree.set(first, std::span{sums}.first(end).subspan(first)), 0);
  }
  int reads = 0;
  machine.before_call = [&](OsCall call, const std::string&) {
    reads += call == OsCall::read ? 1 : 0;
    return 0;
  };
  std::vector<block::Sum> found(190);
  EXPECT_EQ(tree.get(5, found), 0);
  EXPECT_EQ(reads, 2);
  machine.before_call = nullptr;
  for (std::size_t first = 0; first + found.size() <= sums.size(); ++first) {
    ASSERT_EQ(tree.get(first, found), 0);
    ASSERT_TRUE(std::ranges::equal(found, std::span{sums}.subspan(first, found.size()))) << first;
  }
}

TEST_F(Checksums, AWriteToPartOfADamagedBlockFailsAndOneToAllOfItMendsIt) {
  write(0, 1);
  snapshot();
  write(kBlockBytes, 1);
  disk->cut(next_layer());
  write(2 * kBlockBytes, 1);
  // The middle layer stays open, as it does while it is being sealed.
  for (const std::uint64_t block : {0, 1, 2}) {
    flip(fmt::format("{}.data", block + 1), block * kBlockBytes);
    EXPECT_EQ(run(Operation::write, block * kBlockBytes + 512, 512, 2), IoStatus::io_error);
    write(block * kBlockBytes, 3);
  }
  snapshot();
  EXPECT_EQ(read(0, 3 * kBlockBytes), filled(3, 3 * kBlockBytes));
}

TEST_F(Checksums, DamageBeforeTheSnapshotIsNotCertified) {
  write(0, 1);
  flip("1.data", 0);
  reopen();
  write(kBlockBytes, 1);
  flush();
  disk->close();
  ASSERT_EQ(machine.open_file("1.hash")->sync(), 0);  // As a clean reboot does.
  cut_power();
  flip("1.data", kBlockBytes);
  write(2 * kBlockBytes, 1);
  snapshot();
  EXPECT_EQ(run(Operation::read, 0, kBlockBytes), IoStatus::io_error);
  EXPECT_EQ(run(Operation::read, kBlockBytes, kBlockBytes), IoStatus::io_error);
  EXPECT_EQ(read(2 * kBlockBytes), filled(1));
}

TEST_F(Checksums, OutlastASnapshotThatWasNeverCommitted) {
  write(0, 1);
  snapshot();
  disk.reset();
  machine.contents.memories.clear();
  flip("1.data", 0);
  disk.emplace(scheduler, kDiskBytes, machine.open_stack({}, {1, 2}));
  scheduler.drain(random);
  EXPECT_EQ(run(Operation::read, 0, kBlockBytes), IoStatus::io_error);
}

TEST_F(Checksums, ARewriteOnAFullHostDoesNotWaitForThem) {
  write(0, 1);
  flush();
  disk.reset();
  machine.contents.files.erase("1.hash");
  reopen();
  machine.before_call = [](OsCall call, const std::string& file) {
    return call == OsCall::write && file == "1.hash" ? ENOSPC : 0;
  };
  write(0, 2);
  snapshot();
  EXPECT_EQ(read(0), filled(2));
}

// Whichever sectors a power cut keeps, the mark of a closed file must not vouch for stale ones.
TEST_F(Checksums, AreNeverWrongAfterAPowerCutAroundAClose) {
  constexpr std::uint64_t kFarBlock = 100 * kBlockBytes;
  for (int round = 1; round < 120; ++round) {
    write(0, round, kFarBlock + kBlockBytes);
    flush();
    disk->close();
    if (round % 6 == 0) {
      ASSERT_EQ(machine.open_file("1.hash")->sync(), 0);
      write(kFarBlock, round + 100);
    }
    cut_power();
    EXPECT_EQ(disk->stack().open[0]->verify(100, read(kFarBlock)), 0);
  }
}

TEST_F(Checksums, AGuestThatChangesItsPagesDuringAWriteMakesNoDamage) {
  Request request{Operation::write, 0, 64 * kBlockBytes, 1};
  int next = 1;
  machine.before_call = [&](OsCall, const std::string&) {
    std::ranges::fill(request.bytes, static_cast<std::byte>(++next | 1));
    return 0;
  };
  ASSERT_EQ(run(request), IoStatus::ok);
  machine.before_call = nullptr;
  snapshot();
  EXPECT_EQ(run(Operation::read, 0, 64 * kBlockBytes), IoStatus::ok);
}

TEST_F(Checksums, AReadThatNamesOneBufferTwiceIsNotTakenForDamage) {
  write(0, 1);
  write(kBlockBytes, 2);
  snapshot();
  Request request{Operation::read, 0, 2 * kBlockBytes};
  const std::array twice{iovec{request.bytes.data(), kBlockBytes},
                         iovec{request.bytes.data(), kBlockBytes}};
  request.buffers = twice;
  EXPECT_EQ(run(request), IoStatus::ok);
}

TEST_F(Checksums, ASnapshotReadsNoDataAndItsChecksumsFollowTheChange) {
  constexpr std::uint64_t kWrites = 200;
  for (std::uint64_t i = 0; i < kWrites; ++i) write(i * (kDiskBytes / 256), 1);
  calls.clear();
  snapshot();
  EXPECT_LE(calls[OsCall::read], 2U);
  EXPECT_LT(machine.allocated_bytes("1.hash"), kWrites * kBlockBytes / 6);
}

TEST_F(Checksums, DamageToTheLastFlushOfAClosedLayerIsNotTakenForAPowerCut) {
  flush();
  write(0, 1);
  flush();
  disk->close();
  disk.reset();
  machine.contents.memories.clear();
  flip("1.map", block::read_header(*machine.files_of(1).map, 1).log_offset() + 30);
  EXPECT_THROW(reopen(), Error);
}

TEST_F(Checksums, AWorkingStateThatChangedUnderItsWorkerIsNotSealed) {
  write(0, 1);
  flush();
  std::vector<std::byte>& memory = machine.contents.memories["1"];
  // After the header come three nodes, and then the leaf.
  ASSERT_EQ(std::exchange(memory[512 + 3 * 1024], std::byte{}), std::byte{1});
  disk->cut(next_layer());
  int outcome = 0;
  disk->seal([&](int cause) { outcome = cause; });
  scheduler.drain(random);
  EXPECT_EQ(outcome, EIO);
  disk.emplace(scheduler, kDiskBytes, machine.open_stack({}, {1}));
  EXPECT_EQ(read(0), filled(1));
}

TEST_F(Checksums, NumbersTheBlocksOfALayerWithManyExtents) {
  constexpr block::BlockIndex kRuns = 40000;
  const block::Layer files = machine.files_of(live);
  block::FrozenMapWriter map{files};
  for (block::BlockIndex run = 0; run < kRuns; ++run) {
    map.add({run * 5 + 1, run * 5 + 3, block::BlockState::data});
    if (run % 3 == 0) map.add({run * 5 + 3, run * 5 + 4, block::BlockState::zero});
  }
  map.seal();
  const block::DataBlocks blocks{machine.open_frozen(live)};
  for (block::BlockIndex run = 0; run < kRuns; run += 97) {
    std::uint64_t ordinal = 0;
    ASSERT_EQ(blocks.ordinal_of(run * 5 + 2, os::Wait::as_needed, ordinal), 0);
    EXPECT_EQ(ordinal, run * 2 + 1);
    EXPECT_EQ(blocks.ordinal_of(run * 5 + 4, os::Wait::as_needed, ordinal), block::kDamaged);
  }

  // One bad page of the map, which is early in it, costs only its own blocks their numbers.
  flip("1.map", 4 * block::kPageBytes + 100);
  const block::DataBlocks rest{machine.open_frozen(live), block::DataBlocks::BadPages::go_around};
  for (const block::BlockIndex run : {block::BlockIndex{3}, kRuns - 1}) {
    std::uint64_t ordinal = 0;
    ASSERT_EQ(rest.ordinal_of(run * 5 + 2, os::Wait::as_needed, ordinal), 0);
    EXPECT_EQ(ordinal, run * 2 + 1);
  }
}

}  // namespace
}  // namespace lamella::test::one_disk
