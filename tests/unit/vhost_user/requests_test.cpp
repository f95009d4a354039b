// The virtio-blk device, as a well-behaved driver sees it.
#include <random>

#include "unit/vhost_user/rig.h"

namespace lamella::test {
namespace {

using vhost::bit;
using vhost::bytes_of;
using vhost::Id;
using Chain = std::vector<VhostDescriptor>;

std::uint8_t zero(VhostClient& client, std::uint32_t type, virtio_blk_discard_write_zeroes range) {
  return client.queue().execute(type, 0, place(client, bytes_of(range)), sizeof range);
}

// Describes a buffer in pieces of random sizes, some of them empty.
void cut_up(Chain& chain, std::uint64_t address, std::uint32_t bytes, std::uint16_t flags,
            std::mt19937& random) {
  while (bytes > 0) {
    const std::uint32_t scale = random() % 2 == 0 ? 20 : 900;
    const auto piece = std::min<std::uint32_t>(bytes, random() % scale);
    chain.push_back({address, piece, flags});
    address += piece;
    bytes -= piece;
  }
}

// The first `direct` descriptors go in the ring, and any others in an indirect table.
std::uint32_t run_chain(VhostClient& client, Chain chain, std::size_t direct) {
  if (direct < chain.size()) {
    const auto rest = std::span{chain}.subspan(direct);
    const auto bytes = static_cast<std::uint32_t>(rest.size_bytes());
    const std::uint64_t table = client.memory().allocate(bytes, 16);
    write_chain(client.memory().at<VhostDescriptor>(table), rest);
    chain.resize(direct);
    chain.push_back({table, bytes, VhostDescriptor::kIndirect});
  }
  write_chain(client.queue().table(), chain);
  return run_head_zero(client.queue());
}

TEST(VhostRequests, DescribesTheDisk) {
  const Rig rig;
  const auto client = rig.connect();
  EXPECT_EQ(client->features(), vhost::kLinuxFeatures & ~bit(VIRTIO_BLK_F_RO));
  const virtio_blk_config config = client->connection().get_config();
  EXPECT_EQ(+config.capacity, kDiskBytes / 512);
  EXPECT_EQ(+config.blk_size, 512U);
  EXPECT_EQ(config.blk_size << config.physical_block_exp, 4096U);
  EXPECT_EQ(+config.seg_max, 126U);
  EXPECT_EQ(+config.num_queues, 64);
  EXPECT_EQ(+config.wce, 1);
  // A trim of 1 TiB takes some 256 requests, and none overflows 32 bits of bytes.
  EXPECT_EQ((std::uint64_t{1} << 31) / config.max_discard_sectors, 256U);
  EXPECT_LE(std::uint64_t{config.max_write_zeroes_sectors} * 512, UINT32_MAX);
}

TEST(VhostRequests, ReadsWritesAndFlushes) {
  Rig rig;
  const auto client = rig.connect();
  expect_round_trip(rig, *client);
  EXPECT_EQ(client->queue().execute(VIRTIO_BLK_T_FLUSH, 0), kOk);
  rig.on_loop([&] { EXPECT_EQ(rig.device.flushes, 1U); });
  EXPECT_EQ(rig.durable_writes(), 0U);
}

TEST(VhostRequests, AnnouncesTheReadsOfABatch) {
  Rig rig;
  const auto client = rig.connect();
  VhostQueue& queue = client->queue();
  const std::uint64_t buffer = client->memory().allocate(512);
  queue.prepare(0, kRead, 8192, buffer, 512);
  queue.prepare(1, kWrite, 4096, buffer, 512);
  queue.prepare(2, kRead, 512, buffer, 512);

  // Linux puts each request in an indirect table.
  constexpr std::uint32_t kTableBytes = 3 * sizeof(VhostDescriptor);
  const std::uint64_t table = client->memory().allocate(kTableBytes, 16);
  std::copy_n(queue.table(), 3, client->memory().at<VhostDescriptor>(table));
  queue.table()[0] = {table, kTableBytes, VhostDescriptor::kIndirect};

  for (unsigned slot = 0; slot < 3; ++slot) queue.push(slot);
  queue.kick();
  reap(queue, 3);
  rig.on_loop(
      [&] { EXPECT_EQ(rig.device.last_expected, (std::vector<std::uint64_t>{8192, 512})); });
}

TEST(VhostRequests, DiscardAndWriteZeroesClearExactlyTheirRange) {
  Rig rig;
  const auto client = rig.connect();
  auto expected = rig.disk(0, 16384);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_DISCARD, {1, 2, 0}), kOk);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_WRITE_ZEROES, {8, 8, 0}), kOk);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_WRITE_ZEROES, {20, 1, 1}), kOk);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_DISCARD, {24, 1, 1}), kUnsupported);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_WRITE_ZEROES, {24, 1, 2}), kUnsupported);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_DISCARD, {24, UINT32_MAX, 0}), kIoError);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_DISCARD, {24, (1U << 23) + 1, 0}), kIoError);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_DISCARD, {bit(55), 1, 0}), kIoError);
  std::memset(&expected[512], 0, 1024);
  std::memset(&expected[4096], 0, 4096);
  std::memset(&expected[10240], 0, 512);
  EXPECT_EQ(rig.disk(0, 16384), expected);
}

TEST(VhostRequests, SerialNumberIsTheNameCutToTwentyBytes) {
  const Rig rig;
  const auto client = rig.connect();
  const std::uint64_t buffer = client->memory().allocate(64);
  EXPECT_EQ(client->queue().execute(VIRTIO_BLK_T_GET_ID, 0, buffer, 6), kOk);
  EXPECT_STREQ(client->memory().at<char>(buffer), "a-name");
  EXPECT_EQ(client->queue().execute(VIRTIO_BLK_T_GET_ID, 0, buffer, 40), kOk);
  EXPECT_STREQ(client->memory().at<char>(buffer), "a-name-of-more-than-");
}

TEST(VhostRequests, ReadOnlyDiskSaysSoAndRefusesChanges) {
  Rig rig{{.read_only = true}};
  const auto client = rig.connect();
  const std::uint64_t buffer = client->memory().allocate(512);
  EXPECT_NE(client->features() & bit(VIRTIO_BLK_F_RO), 0U);
  EXPECT_EQ(client->queue().execute(kWrite, 0, buffer, 512), kIoError);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_DISCARD, {0, 1, 0}), kIoError);
  EXPECT_EQ(client->queue().execute(kRead, 0, buffer, 512), kOk);
  EXPECT_EQ(guest_bytes(*client, buffer, 512), random_bytes(512, 0));
}

TEST(VhostRequests, DeviceErrorsReachTheGuest) {
  Rig rig;
  const auto client = rig.connect();
  rig.on_loop([&] { rig.device.forced_status = block::IoStatus::no_space; });
  EXPECT_EQ(client->queue().execute(kWrite, 0, client->memory().allocate(512), 512), kIoError);
  EXPECT_EQ(client->queue().execute(VIRTIO_BLK_T_FLUSH, 0), kIoError);
}

TEST(VhostRequests, AnyFramingWorks) {
  Rig rig;
  const auto client = rig.connect();
  std::mt19937 random{1};
  for (unsigned round = 0; round < 200; ++round) {
    SCOPED_TRACE(round);
    const auto data = random_bytes(1024, round + 1);
    const std::uint64_t out = place(*client, bytes_of(virtio_blk_outhdr{kWrite, 0, round}));
    ASSERT_EQ(place(*client, data), out + 16);
    const std::uint64_t status = place(*client, bytes_of('?'));
    Chain write;
    cut_up(write, out, 16 + 1024, 0, random);
    cut_up(write, status, 1, VhostDescriptor::kWrite, random);
    ASSERT_EQ(run_chain(*client, write, random() % (2 * write.size())), 1U);
    ASSERT_EQ(*client->memory().at<std::uint8_t>(status), kOk);
    ASSERT_EQ(rig.disk(std::size_t{round} * 512, 1024), data);

    const std::uint64_t in = place(*client, std::vector(1025, std::byte{'?'}));
    Chain read;
    cut_up(read, place(*client, bytes_of(virtio_blk_outhdr{kRead, 0, round})), 16, 0, random);
    cut_up(read, in, 1025, VhostDescriptor::kWrite, random);
    ASSERT_EQ(run_chain(*client, read, random() % (2 * read.size())), 1025U);
    ASSERT_EQ(*client->memory().at<std::uint8_t>(in + 1024), kOk);
    ASSERT_EQ(guest_bytes(*client, in, 1024), data);
  }
}

TEST(VhostRequests, BuffersAndIndirectTablesMayCrossRegions) {
  Rig rig;
  const auto client = rig.connect();
  VhostMemory& memory = client->memory();
  // Neither boundary is at a page of the file, and the first cuts a descriptor in two.
  const std::uint64_t table = memory.allocate(48);
  const std::uint64_t buffer = memory.allocate(4096);
  const std::uint64_t first = table + 24 - VhostMemory::kBase;
  const std::uint64_t second = buffer + 1000 - VhostMemory::kBase;
  client->connection().set_memory_table(
      std::array{memory.region(0, first), memory.region(first, second - first),
                 memory.region(second, memory.size() - second)},
      memory.file());

  const std::uint64_t status = place(*client, bytes_of('?'));
  write_chain(memory.at<VhostDescriptor>(table),
              Chain{{place(*client, bytes_of(virtio_blk_outhdr{kRead, 0, 8})), 16},
                    {buffer, 4096, VhostDescriptor::kWrite},
                    {status, 1, VhostDescriptor::kWrite}});
  client->queue().table()[0] = {table, 48, VhostDescriptor::kIndirect};
  EXPECT_EQ(run_head_zero(client->queue()), 4097U);
  EXPECT_EQ(*memory.at<std::uint8_t>(status), kOk);
  EXPECT_EQ(guest_bytes(*client, buffer, 4096), rig.disk(4096, 4096));
}

TEST(VhostRequests, AllQueuesWork) {
  Rig rig;
  const auto client =
      rig.connect({.queues = 64, .queue_size = 1024, .protocol_features = kAllProtocolFeatures});
  EXPECT_EQ(client->connection().get(Id::get_queue_num), 64U);
  for (unsigned queue = 0; queue < 64; ++queue) expect_round_trip(rig, *client, queue);
}

TEST(VhostRequests, RequestsInTheDeviceAreBoundedAndEveryQueueGetsAShare) {
  Rig rig;
  const auto client = rig.connect({.queues = 5, .queue_size = 1024});
  rig.hold_requests();
  for (unsigned queue = 0; queue < 4; ++queue) submit_reads(*client, 0, 340, queue);
  rig.await_held(1024);
  submit_reads(*client, 0, 1, 4);
  EXPECT_EQ(rig.held(), 1024U);
  for (int freed = 0; freed < 10; ++freed) {
    rig.release_one(1023);  // The newest, so that the last queue's finishes soon after it starts.
    rig.await_held(1024);
  }
  EXPECT_EQ(client->queue(4).finished(), 1U);
  rig.release();
  for (unsigned queue = 0; queue < 4; ++queue) {
    EXPECT_EQ(reap(client->queue(queue), 340).size(), 340U);
  }
}

TEST(VhostRequests, CompletionsMayOvertakeEachOther) {
  Rig rig;
  const auto client = rig.connect();
  rig.hold_requests();
  submit_reads(*client, 0, 3);
  rig.await_held(3);
  rig.release();
  EXPECT_EQ(reap(client->queue(), 3), (std::vector{2U, 1U, 0U}));
}

// With and without the event index.
class VhostSignals : public testing::TestWithParam<std::uint64_t> {};

INSTANTIATE_TEST_SUITE_P(Modes, VhostSignals,
                         testing::Values(vhost::kLinuxFeatures,
                                         vhost::kLinuxFeatures & ~vhost::kEventIndex));

TEST_P(VhostSignals, NoneIsLostWhileIndexesWrapAndTheLoopDozes) {
  const Rig rig;
  const auto client = rig.connect({.features = GetParam()});
  VhostQueue& queue = client->queue();
  submit_reads(*client, 0, queue.slots());
  reap(queue, queue.slots());
  std::mt19937 random{2};
  for (unsigned done = 0; done < 70'000;) {
    const unsigned count = 1 + random() % queue.slots();
    for (unsigned slot = 0; slot < count; ++slot) {
      queue.aim(slot, kRead, 0);
      queue.push(slot);
    }
    queue.kick();
    auto slots = reap(queue, count);
    ASSERT_EQ(slots.size(), count);
    done += count;
    if (random() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds{random() % 100});
  }
}

TEST_P(VhostSignals, InterruptsComeOnlyWhenWanted) {
  Rig rig;
  const auto client = rig.connect({.features = GetParam()});
  VhostQueue& queue = client->queue();
  const auto interrupted = [&] {
    rig.settle();
    std::uint64_t count = 0;
    return ::read(queue.call_fd(), &count, sizeof count) > 0;
  };
  std::uint16_t& flags = queue.available()[0];
  std::uint16_t& event = queue.available()[2 + queue.size()];
  EXPECT_TRUE(interrupted()) << "a starting ring signals once, in case its predecessor did not";

  flags = 1;
  event = 1;
  submit_reads(*client, 0, 1);
  EXPECT_FALSE(interrupted());
  EXPECT_EQ(queue.finished(), 1U);
  flags = 0;
  submit_reads(*client, 1, 1);
  EXPECT_TRUE(interrupted());
}

TEST(VhostWriteCache, DriverWithoutFlushGetsWriteThroughAndOneHint) {
  Rig rig;
  const auto client = rig.connect({.features = vhost::kLinuxFeatures & ~vhost::kFlush});
  EXPECT_EQ(client->queue().execute(kRead, 0, client->memory().allocate(512), 512), kOk);
  EXPECT_EQ(rig.logged("cache_type"), 0U) << "firmware reads without FLUSH, which is no mistake";
  expect_round_trip(rig, *client);
  EXPECT_EQ(zero(*client, VIRTIO_BLK_T_WRITE_ZEROES, {0, 1, 0}), kOk);
  EXPECT_EQ(rig.durable_writes(), 2U);
  EXPECT_EQ(rig.logged("cache_type to Writeback"), 1U);
}

TEST(VhostWriteCache, UnsafeCacheOptsOut) {
  Rig rig{{.unsafe_cache = true}};
  const auto client = rig.connect({.features = vhost::kLinuxFeatures & ~vhost::kFlush});
  expect_round_trip(rig, *client);
  EXPECT_EQ(rig.durable_writes(), 0U);
  EXPECT_EQ(rig.logged("cache_type"), 0U);
}

TEST(VhostWriteCache, GuestsChoiceHoldsAcrossAReconnection) {
  Rig rig;
  const auto client = rig.connect({.protocol_features = kAllProtocolFeatures});
  client->connection().set_writeback(false);
  EXPECT_EQ(+client->connection().get_config().wce, 0);
  expect_round_trip(rig, *client);
  EXPECT_EQ(rig.durable_writes(), 1U);

  client->reconnect();
  client->start();
  expect_round_trip(rig, *client);
  EXPECT_EQ(rig.durable_writes(), 2U);

  client->connection().set_writeback(true);
  expect_round_trip(rig, *client);
  EXPECT_EQ(rig.durable_writes(), 2U);
}

}  // namespace
}  // namespace lamella::test
