// Stopping, resizing, changing memory and changing clients, mostly with requests in flight.
#include <sys/socket.h>

#include "unit/vhost_user/rig.h"

namespace lamella::test {
namespace {

using vhost::bytes_of;
using vhost::Id;

constexpr std::uint32_t kWantAck = vhost::kVersion | vhost::kNeedReply;

// Sends a message while two reads are in the device. Its answer must wait for them, and a third
// read must be left in the ring meanwhile.
vhost::Reply send_while_busy(Rig& rig, VhostClient& client, Id id, VhostConnection::Bytes payload,
                             std::span<const int> fds = {}) {
  rig.hold_requests();
  submit_reads(client, 0, 2);
  rig.await_held(2);
  client.connection().send(id, payload, fds, kWantAck);
  rig.settle();
  submit_reads(client, 2, 1);
  EXPECT_EQ(rig.held(), 2U);
  EXPECT_FALSE(client.connection().readable());
  rig.release();
  vhost::Reply reply = client.connection().receive();
  EXPECT_GE(client.queue().finished(), 2U);
  return reply;
}

VhostConnection open_backend_channel(VhostClient& client) {
  std::array<int, 2> ends{};
  ensure(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  const os::Fd theirs{ends[1]};
  client.connection().tell(Id::set_backend_req_fd, {}, std::array{theirs.get()});
  return VhostConnection{os::Fd{ends[0]}};
}

void grow(Rig& rig) {
  rig.on_loop([&] {
    rig.device.bytes.resize(rig.device.size() + 4096);
    rig.server->capacity_changed();
  });
}

TEST(VhostLifecycle, GetVringBaseWaitsForRequestsAndStopsTheRing) {
  Rig rig;
  const auto client = rig.connect();
  const auto reply =
      send_while_busy(rig, *client, Id::get_vring_base, bytes_of(vhost::RingState{0, 0}));
  EXPECT_EQ(reply.as<vhost::RingState>().value, 2U);
  rig.settle();
  EXPECT_EQ(client->queue().finished(), 2U);
  client->start_queue(0, 2);
  EXPECT_EQ(reap(client->queue(), 3), (std::vector{1U, 0U, 2U}));
}

TEST(VhostLifecycle, DisablingWaitsForRequestsAndLeavesTheRestQueued) {
  Rig rig;
  const auto client = rig.connect();
  const auto reply =
      send_while_busy(rig, *client, Id::set_vring_enable, bytes_of(vhost::RingState{0, 0}));
  EXPECT_EQ(reply.as<std::uint64_t>(), 0U);
  rig.settle();
  EXPECT_EQ(client->queue().finished(), 2U);
  client->connection().set_ring(Id::set_vring_enable, 0, 1);
  EXPECT_EQ(reap(client->queue(), 3), (std::vector{1U, 0U, 2U}));
}

TEST(VhostLifecycle, RingsNeedNoEnablingWithoutProtocolFeatures) {
  Rig rig;
  VhostClient client{rig.socket()};
  client.set_features(vhost::kVersion1 | vhost::kFlush);
  client.share_memory();
  client.start_queue(0, 0);
  expect_round_trip(rig, client);
}

TEST(VhostLifecycle, MemoryTableChangesUnderRequests) {
  Rig rig;
  const auto client = rig.connect();
  VhostMemory& memory = client->memory();
  const struct {
    std::uint64_t count;
    VhostRegion region;
  } table{1, memory.region(0, memory.size() / 2)};
  const auto reply =
      send_while_busy(rig, *client, Id::set_mem_table, bytes_of(table), std::array{memory.file()});
  EXPECT_EQ(reply.as<std::uint64_t>(), 0U);
  EXPECT_EQ(reap(client->queue(), 3).size(), 3U);
  EXPECT_EQ(guest_bytes(*client, client->queue().table()[4].address, 4096), rig.disk(4096, 4096));
  const std::uint64_t gone = VhostMemory::kBase + memory.size() / 2;
  EXPECT_EQ(client->queue().execute(kRead, 0, gone, 512), kIoError);
}

TEST(VhostLifecycle, RingWaitsWhileItsRegionIsReplaced) {
  Rig rig;
  const auto client = rig.connect({.protocol_features = kAllProtocolFeatures});
  const VhostRegion all = client->memory().region(0, client->memory().size());
  client->connection().change_region(Id::rem_mem_reg, all, -1);
  submit_reads(*client, 0, 1);
  rig.settle();
  EXPECT_EQ(client->queue().finished(), 0U);
  client->connection().change_region(Id::add_mem_reg, all, client->memory().file());
  EXPECT_EQ(reap(client->queue(), 1).size(), 1U);
}

TEST(VhostLifecycle, EveryMemorySlotWorksAndNoMore) {
  Rig rig;
  const auto client = rig.connect({.protocol_features = kAllProtocolFeatures});
  const VhostConnection& connection = client->connection();
  const VhostMemory plugged{1 << 20};
  const auto plug = [&](std::uint64_t slot) {
    VhostRegion region = plugged.region(slot * 4096, 4096);
    region.guest_address = slot * 4096;
    connection.change_region(Id::add_mem_reg, region, plugged.file());
  };
  const std::uint64_t slots = connection.get(Id::get_max_mem_slots);
  for (std::uint64_t slot = 1; slot < slots; ++slot) plug(slot);
  const auto bytes = static_cast<std::uint32_t>((slots - 1) * 4096);
  EXPECT_EQ(client->queue().execute(kRead, 0, 4096, bytes), kOk);
  EXPECT_EQ(std::memcmp(plugged.at(VhostMemory::kBase + 4096), rig.disk(0, bytes).data(), bytes),
            0);
  EXPECT_THROW(plug(slots), Error);
}

TEST(VhostLifecycle, GrowthIsAnnouncedOnceTheDeviceRuns) {
  Rig rig;
  const auto client = rig.connect({.protocol_features = kAllProtocolFeatures});
  EXPECT_EQ(client->capacity_bytes(), kDiskBytes);
  const VhostConnection channel = open_backend_channel(*client);
  rig.settle();
  EXPECT_FALSE(channel.readable());

  grow(rig);
  EXPECT_EQ(static_cast<unsigned>(channel.receive().header.id), 2U);
  EXPECT_EQ(client->capacity_bytes(), kDiskBytes + 4096);
  EXPECT_EQ(client->queue().execute(kRead, kDiskBytes, client->memory().allocate(512), 512), kOk);

  const auto base = static_cast<std::uint16_t>(client->connection().stop_ring(0));
  grow(rig);
  EXPECT_FALSE(channel.readable());
  client->start_queue(0, base);
  EXPECT_EQ(static_cast<unsigned>(channel.receive().header.id), 2U);
}

TEST(VhostLifecycle, UnreadBackendChannelBlocksNothing) {
  Rig rig;
  const auto client = rig.connect({.protocol_features = kAllProtocolFeatures});
  const VhostConnection channel = open_backend_channel(*client);
  for (int i = 0; i < 1000; ++i) grow(rig);
  expect_round_trip(rig, *client);
}

TEST(VhostClients, SecondWriterIsClosedAtOnce) {
  Rig rig;
  const auto first = rig.connect();
  EXPECT_TRUE(is_dropped(VhostConnection{rig.socket()}));
  EXPECT_EQ(rig.clients(), 1U);
  expect_round_trip(rig, *first);
}

TEST(VhostClients, CountIsCurrentBeforeTheLoopHasNoticed) {
  Rig rig;
  rig.on_loop([&] {
    VhostConnection connection{rig.socket()};
    EXPECT_EQ(rig.server->clients(), 1U);
    connection.close();
    EXPECT_EQ(rig.server->clients(), 0U);
  });
}

TEST(VhostClients, ReadOnlyDiskServesEightAtOnce) {
  Rig rig{{.read_only = true}};
  std::vector<std::unique_ptr<VhostClient>> clients(8);
  for (auto& client : clients) client = rig.connect();
  EXPECT_TRUE(is_dropped(VhostConnection{rig.socket()}));
  clients[3].reset();
  clients[3] = rig.connect();
  EXPECT_EQ(rig.clients(), 8U);
  for (const auto& client : clients) {
    const std::uint64_t buffer = client->memory().allocate(512);
    EXPECT_EQ(client->queue().execute(kRead, 512, buffer, 512), kOk);
    EXPECT_EQ(guest_bytes(*client, buffer, 512), rig.disk(512, 512));
  }
}

TEST(VhostClients, NewcomerWaitsForTheRequestsOfOneThatLeft) {
  for (const bool read_only : {false, true}) {
    Rig rig{{.read_only = read_only}};
    const auto client = rig.connect({.protocol_features = kAllProtocolFeatures});
    rig.hold_requests();
    submit_reads(*client, 0, 2);
    rig.await_held(2);
    client->reconnect();
    client->connection().send(Id::get_features);
    rig.settle();
    submit_reads(*client, 2, 1);
    EXPECT_EQ(rig.held(), 2U);
    EXPECT_EQ(rig.clients(), 1U);
    EXPECT_FALSE(client->connection().readable());

    rig.release();
    EXPECT_EQ(client->connection().receive().header.id, Id::get_features);
    client->start();
    EXPECT_EQ(reap(client->queue(), 3), (std::vector{1U, 0U, 2U}));
    EXPECT_EQ(client->connection().stop_ring(0), 3U);
    EXPECT_EQ(client->queue().used_index(), 3);
  }
}

TEST(VhostClients, OneMayLeaveWhileItsMessageIsHeld) {
  Rig rig;
  auto client = rig.connect();
  rig.hold_requests();
  submit_reads(*client, 0, 2);
  rig.await_held(2);
  client->connection().send(Id::get_vring_base, bytes_of(vhost::RingState{0, 0}));
  rig.settle();
  client.reset();
  rig.settle();
  rig.release();
  expect_round_trip(rig, *rig.connect());
}

TEST(VhostClients, StopCallsBackOnceTheDeviceIsEmpty) {
  bool stopped = false;
  Rig rig;
  const auto client = rig.connect();
  rig.hold_requests();
  submit_reads(*client, 0, 2);
  rig.await_held(2);
  rig.on_loop([&] { rig.server->stop([&] { stopped = true; }); });
  submit_reads(*client, 2, 1);
  EXPECT_EQ(rig.held(), 2U);
  rig.on_loop([&] { EXPECT_FALSE(stopped); });
  rig.release();
  rig.await([&] { return stopped; });
  EXPECT_TRUE(is_dropped(client->connection()));
  EXPECT_EQ(client->queue().finished(), 2U);
  EXPECT_EQ(rig.clients(), 0U);
}

}  // namespace
}  // namespace lamella::test
