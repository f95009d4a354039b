// Malformed rings and messages: each fails alone or ends its connection, and the server goes on.
#include <fcntl.h>
#include <sys/eventfd.h>

#include <random>

#include "os/socket.h"
#include "unit/vhost_user/rig.h"

namespace lamella::test {
namespace {

using vhost::bit;
using vhost::bytes_of;
using vhost::Id;
using Chain = std::vector<VhostDescriptor>;

constexpr std::uint16_t kNext = VhostDescriptor::kNext;
constexpr std::uint16_t kIn = VhostDescriptor::kWrite;
constexpr std::uint16_t kIndirect = VhostDescriptor::kIndirect;

// Places in guest memory, beyond the rings.
constexpr std::uint64_t kHeader = VhostMemory::kBase + (1 << 20);
constexpr std::uint64_t kStatus = kHeader + 64;
constexpr std::uint64_t kTable = kHeader + 4096;
constexpr std::uint64_t kData = kHeader + (1 << 20);
constexpr std::uint64_t kEnd = VhostMemory::kBase + VhostOptions{}.memory_bytes;
constexpr VhostDescriptor kHeaderPart{kHeader, 16};
constexpr VhostDescriptor kStatusPart{kStatus, 1, kIn};

std::size_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {});
}

TEST(VhostBadInput, BadRequestFailsAlone) {
  struct Case {
    const char* what;
    virtio_blk_outhdr header;
    Chain data;
    std::uint8_t status = kIoError;
  };
  const std::vector<Case> cases{
      {"unknown type", {77}, {}, kUnsupported},
      {"past the end", {kWrite, 0, kDiskBytes / 512 - 1}, {{kData, 1024}}},
      {"offset that wraps to 0", {kWrite, 0, bit(55)}, {{kData, 512}}},
      {"part of a sector", {kWrite}, {{kData, 100}}},
      {"read into a readable buffer", {kRead}, {{kData, 512}}},
      {"write from a writable buffer", {kWrite}, {{kData, 512, kIn}}},
      {"buffer outside memory", {kWrite}, {{0, 512}}},
      {"buffer that leaves memory", {kRead}, {{kEnd - 256, 512, kIn}}},
      {"buffer that wraps", {kWrite}, {{UINT64_MAX - 255, 512}}},
      {"huge buffer", {kRead}, {{kData, UINT32_MAX, kIn}}},
      {"short range", {VIRTIO_BLK_T_DISCARD}, {{kData, 15}}},
      {"two ranges", {VIRTIO_BLK_T_DISCARD}, {{kData, 32}}, kUnsupported},
      {"serial into a readable buffer", {VIRTIO_BLK_T_GET_ID}, {{kData, 20}}},
  };
  Rig rig;
  const auto client = rig.connect();
  for (Case bad : cases) {
    *client->memory().at<virtio_blk_outhdr>(kHeader) = bad.header;
    *client->memory().at<char>(kStatus) = '?';
    bad.data.insert(bad.data.begin(), kHeaderPart);
    bad.data.push_back(kStatusPart);
    write_chain(client->queue().table(), bad.data);
    EXPECT_EQ(run_head_zero(client->queue()), 1U) << bad.what;
    EXPECT_EQ(*client->memory().at<std::uint8_t>(kStatus), bad.status) << bad.what;
  }
  EXPECT_TRUE(rig.disk(0, kDiskBytes) == random_bytes(kDiskBytes, 0));
  expect_round_trip(rig, *client);
}

TEST(VhostBadInput, ShortOrOversizedRequestNeverReachesTheDevice) {
  Rig rig;
  const auto client = rig.connect({.queue_size = 1024});
  VhostMemory& memory = client->memory();
  const std::uint64_t seam = kData + 256 - VhostMemory::kBase;
  client->connection().set_memory_table(
      std::array{memory.region(0, seam), memory.region(seam, memory.size() - seam)}, memory.file());
  rig.hold_requests();

  Chain many_parts(600, {kData, 512, kIn});  // Each is two, since it crosses the seam.
  many_parts.front() = kHeaderPart;
  many_parts.back() = kStatusPart;
  for (const Chain& chain :
       {Chain{{kHeader, 15}, kStatusPart}, Chain{kHeaderPart, {kData, 129 << 20, kIn}, kStatusPart},
        many_parts}) {
    *memory.at<char>(kStatus) = '?';
    write_chain(client->queue().table(), chain);
    run_head_zero(client->queue());
    EXPECT_EQ(*memory.at<std::uint8_t>(kStatus), kIoError);
  }
}

TEST(VhostBadInput, ChainThatCannotBeAnsweredEndsTheConnection) {
  struct Case {
    const char* what;
    Chain ring;
    Chain indirect = {{kHeader, 16, kNext, 1}, kStatusPart};
  };
  const std::vector<Case> cases{
      {"loop", {{kHeader, 16, kNext, 1}, {kStatus, 1, kIn | kNext, 1}}},
      {"loop of empty descriptors", {{kHeader, 0, kNext, 0}}},
      {"link beyond the table", {{kHeader, 16, kNext, 256}}},
      {"no status", {kHeaderPart}},
      {"status outside memory", {{kHeader, 16, kNext, 1}, {kEnd, 1, kIn}}},
      {"readable after writable", {{kStatus, 1, kIn | kNext, 1}, kHeaderPart}},
      {"empty indirect table", {{kTable, 0, kIndirect}}},
      {"ragged indirect table", {{kTable, 33, kIndirect}}},
      {"indirect table outside memory", {{kEnd - 8, 32, kIndirect}}},
      {"indirect table with a next", {{kTable, 32, kIndirect | kNext, 1}, kStatusPart}},
      {"link beyond an indirect table", {{kTable, 16, kIndirect}}},
      {"nested indirect table", {{kTable, 16, kIndirect}}, {{kTable, 16, kIndirect | kIn}}},
      {"loop in a huge indirect table", {{kTable, 0xfffffff0, kIndirect}}, {{kData, 1, kNext, 0}}},
  };
  Rig rig;
  for (const Case& bad : cases) {
    const auto client = rig.connect();
    std::ranges::copy(bad.ring, client->queue().table());
    std::ranges::copy(bad.indirect, client->memory().at<VhostDescriptor>(kTable));
    client->queue().push_head(0);
    client->queue().kick();
    EXPECT_TRUE(is_dropped(client->connection())) << bad.what;
    EXPECT_EQ(client->queue().finished(), 0U) << bad.what;
  }
  EXPECT_EQ(rig.logged("descriptor chain"), cases.size());
  expect_round_trip(rig, *rig.connect());
}

TEST(VhostBadInput, HeadBeyondTheTableEndsTheConnection) {
  const Rig rig;
  const auto client = rig.connect();
  client->queue().push_head(256);
  client->queue().kick();
  EXPECT_TRUE(is_dropped(client->connection()));
}

TEST(VhostBadInput, JumpOfTheAvailableIndexEndsTheConnection) {
  Rig rig;
  const auto client = rig.connect();
  client->queue().prepare(0, VIRTIO_BLK_T_FLUSH, 0, 0, 0);
  for (int i = 0; i < 257; ++i) client->queue().push(0);
  client->queue().kick();
  EXPECT_TRUE(is_dropped(client->connection()));
  EXPECT_EQ(client->queue().finished(), 0U);
}

TEST(VhostBadInput, HeadOfferedTwiceEndsTheConnectionOnceItHasFinished) {
  Rig rig;
  const auto client = rig.connect();
  rig.hold_requests();
  submit_reads(*client, 0, 1);
  client->queue().push(0);
  client->queue().kick();
  EXPECT_EQ(rig.held(), 1U);
  EXPECT_EQ(rig.clients(), 0U);
  rig.release();
  EXPECT_TRUE(is_dropped(client->connection()));
}

TEST(VhostBadInput, BadMessageIsRefusedAndLeavesNothingBehind) {
  using Action = void (*)(VhostConnection&, VhostClient&);
  static constexpr auto kMoveUsedRing = [](VhostClient& client, std::uint64_t to) {
    const auto start = client.memory().region(0, 0).user_address;
    const VhostConnection& c = client.connection();
    c.stop_ring(0);
    c.tell(Id::set_vring_addr, bytes_of(vhost::RingAddresses{0, 0, start, start + to, start}));
    c.set_ring_fd(Id::set_vring_kick, 0, client.queue().kick_fd());
  };
  static constexpr auto kShare = [](VhostClient& client, VhostRegion region) {
    client.connection().set_memory_table({&region, 1}, client.memory().file());
  };
  const std::vector<std::pair<const char*, Action>> cases{
      {"not supported", [](auto& c, auto&) { c.tell(Id{999}); }},
      {"too short", [](auto& c, auto&) { c.tell(Id::set_features, bytes_of(1)); }},
      {"not offered", [](auto& c, auto&) { c.set(Id::set_features, bit(34)); }},
      {"names queue 64", [](auto& c, auto&) { c.set_ring(Id::set_vring_num, 64, 128); }},
      {"size 0 ", [](auto& c, auto&) { c.set_ring(Id::set_vring_num, 0, 0); }},
      {"size 100 ", [](auto& c, auto&) { c.set_ring(Id::set_vring_num, 0, 100); }},
      {"size 2048", [](auto& c, auto&) { c.set_ring(Id::set_vring_num, 0, 2048); }},
      {"0 descriptors", [](auto& c, auto&) { c.set(Id::set_vring_kick, 0); }},
      {"without a kick", [](auto& c, auto&) { c.set(Id::set_vring_kick, bit(8)); }},
      {"cannot watch",
       [](auto& c, auto& g) { c.set_ring_fd(Id::set_vring_kick, 0, g.memory().file()); }},
      {"not an eventfd",
       [](auto& c, auto& g) { c.set_ring_fd(Id::set_vring_call, 0, g.memory().file()); }},
      {"misaligned", [](auto&, auto& g) { kMoveUsedRing(g, 2); }},
      {"not in shared memory", [](auto&, auto& g) { kMoveUsedRing(g, g.memory().size() - 64); }},
      {"outside its file",
       [](auto&, auto& g) { kShare(g, g.memory().region(1, g.memory().size())); }},
      {"outside its file", [](auto&, auto& g) { kShare(g, {0, 4096, 0, UINT64_MAX - 100}); }},
      {"last address", [](auto&, auto& g) { kShare(g, {UINT64_MAX - 100, 4096}); }},
      {"9 regions", [](auto& c, auto&) { c.set(Id::set_mem_table, 9); }},
      {"unknown memory", [](auto& c, auto&) { c.change_region(Id::rem_mem_reg, {1, 1}, -1); }},
      {"reads beyond",
       [](auto& c, auto&) { c.tell(Id::get_config, bytes_of(std::array{~0U, 2U, 0U})); }},
      {"read-only part",
       [](auto& c, auto&) { c.tell(Id::set_config, bytes_of(std::array{0, 4, 0, 0})); }},
      {"65 queues", [](auto& c, auto&) { c.get_inflight(65, 128); }},
      {"another kind",
       [](auto& c, auto& g) {
         c.set_inflight({{64, 0, 1, 128}, os::Fd{::dup(g.memory().file())}});
       }},
  };
  for (const auto& [logged, send] : cases) {
    SCOPED_TRACE(logged);
    Rig rig;
    const std::size_t descriptors = open_descriptors();
    {
      const auto client = rig.connect({.protocol_features = kAllProtocolFeatures});
      EXPECT_THROW(send(client->connection(), *client), Error);
      EXPECT_TRUE(is_dropped(client->connection()));
    }
    EXPECT_EQ(rig.logged(logged), 1U);
    EXPECT_EQ(open_descriptors(), descriptors);
    expect_round_trip(rig, *rig.connect());
  }
}

TEST(VhostBadInput, OtherProtocolsAreDroppedAndTheLogStaysShort) {
  Rig rig;
  for (std::uint32_t i = 0; i < 200; ++i) {
    const VhostConnection connection{rig.socket()};
    connection.send_raw(bytes_of(vhost::Header{Id::set_owner, i % 2, i % 2 * UINT32_MAX}));
    ASSERT_TRUE(is_dropped(connection));
  }
  EXPECT_EQ(rig.logged("does not speak vhost-user"), 19U);
}

TEST(VhostBadInput, HalfAMessageStallsNothing) {
  Rig rig;
  const auto client = rig.connect();
  const struct {
    vhost::Header header{Id::get_vring_base, vhost::kVersion, 8};
    vhost::RingState ring{};
  } message;
  for (std::size_t at = 0; at < sizeof message; at += 5) {
    expect_round_trip(rig, *client);
    client->connection().send_raw(bytes_of(message).subspan(at, 5));
    rig.settle();
  }
  EXPECT_EQ(client->connection().receive().as<vhost::RingState>().value, 8U);
}

TEST(VhostBadInput, ClientThatReadsNoRepliesIsDropped) {
  Rig rig;
  const VhostConnection connection{rig.socket()};
  const auto ask_for_ever = [&] {
    for (int i = 0; i < 1'000'000; ++i) connection.send(Id::get_features);
  };
  EXPECT_THROW(ask_for_ever(), Error);
  expect_round_trip(rig, *rig.connect());
}

TEST(VhostBadInput, BlockingEventfdsStallNothing) {
  Rig rig;
  VhostClient client{rig.socket()};
  VhostQueue& queue = client.queue();
  ASSERT_EQ(::fcntl(queue.kick_fd(), F_SETFL, 0), 0);
  ASSERT_EQ(::fcntl(queue.call_fd(), F_SETFL, 0), 0);
  ASSERT_EQ(::eventfd_write(queue.call_fd(), UINT64_MAX - 1), 0);
  client.start();
  submit_reads(client, 0, 1);
  rig.await([&] { return queue.finished() == 1; });
}

// Changes one field of a sound request at a time, so that most get a long way.
void mutate(VhostClient& client, std::mt19937_64& random) {
  const std::array<std::uint64_t, 10> values{0,
                                             1,
                                             random() % 8,
                                             random() % 4096,
                                             kTable,
                                             kData,
                                             kEnd - random() % 600,
                                             UINT32_MAX,
                                             UINT64_MAX - random() % 600,
                                             random()};
  const std::uint64_t value = values[random() % values.size()];
  VhostDescriptor* table =
      random() % 2 == 0 ? client.queue().table() : client.memory().at<VhostDescriptor>(kTable);
  VhostDescriptor& descriptor = table[random() % 3];
  auto& header = *client.memory().at<virtio_blk_outhdr>(kHeader);
  switch (random() % 6) {
    case 0:
      descriptor.address = value;
      break;
    case 1:
      descriptor.length = static_cast<std::uint32_t>(value);
      break;
    case 2:
      descriptor.flags = static_cast<std::uint16_t>(value);
      break;
    case 3:
      descriptor.next = static_cast<std::uint16_t>(value);
      break;
    case 4:
      header.type = static_cast<std::uint32_t>(random() % 16);
      break;
    default:
      header.sector = value;
  }
}

TEST(VhostBadInput, RandomChainsAreAnsweredOrDropped) {
  Rig rig;
  std::mt19937_64 random{4};
  auto client = rig.connect();
  unsigned answered = 0;
  unsigned dropped = 0;
  for (int round = 0; round < 1500; ++round) {
    const Chain sound{kHeaderPart, {kData, 1024, kIn}, kStatusPart};
    VhostQueue& queue = client->queue();
    *client->memory().at<virtio_blk_outhdr>(kHeader) = {};
    write_chain(queue.table(), sound);
    write_chain(client->memory().at<VhostDescriptor>(kTable), sound);
    if (random() % 2 == 0) queue.table()[0] = {kTable, 48, kIndirect};
    for (auto changes = 1 + random() % 3; changes > 0; --changes) mutate(*client, random);
    queue.push_head(0);
    queue.kick();
    rig.await([&] { return queue.finished() == 1 || rig.server->clients() == 0; });
    if (queue.finished() == 1) {
      ASSERT_EQ(queue.pop().head, 0U);
      ++answered;
    } else {
      client = rig.connect();
      ++dropped;
    }
  }
  EXPECT_GT(answered, 500U);
  EXPECT_GT(dropped, 50U);
  expect_round_trip(rig, *client);
}

TEST(VhostBadInput, RandomMessagesUnderLoadLeaveTheServerWorking) {
  Rig rig;
  std::mt19937 random{5};
  const std::size_t descriptors = open_descriptors();
  for (int round = 0; round < 300; ++round) {
    const auto client = rig.connect({.queues = 2, .protocol_features = kAllProtocolFeatures});
    rig.hold_requests();
    submit_reads(*client, 0, 4);
    for (int sent = 0; sent < 4; ++sent) {
      struct {
        vhost::Header header;
        std::array<std::uint32_t, 12> words;
      } message{{Id{static_cast<std::uint32_t>(1 + random() % 40)}, vhost::kVersion, 48}};
      for (auto& word : message.words) word = random() % 4 == 0 ? 1U << (random() % 32) : 0;
      const std::array fds{random() % 2 == 0 ? client->memory().file() : client->queue().kick_fd()};
      os::send_with_fds(client->connection().fd(), bytes_of(message), {fds.data(), random() % 2});
    }
    rig.settle();
    rig.release();
    rig.settle();
  }
  expect_round_trip(rig, *rig.connect());
  rig.settle();
  EXPECT_EQ(open_descriptors(), descriptors);
}

}  // namespace
}  // namespace lamella::test
