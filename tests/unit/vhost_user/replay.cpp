#include "unit/vhost_user/replay.h"

#include <cstring>
#include <sstream>
#include <utility>
#include <vector>

#include "unit/vhost_user/rig.h"

namespace lamella::test {
namespace {

struct RecordedMessage {
  char direction = 0;
  vhost::Id id{};
  std::uint32_t flags = 0;
  std::size_t descriptors = 0;
  std::vector<std::byte> payload;

  template <typename T>
  T start() const {
    T value{};
    ensure(payload.size() >= sizeof value);
    std::memcpy(&value, payload.data(), sizeof value);
    return value;
  }
};

RecordedMessage parse_recorded(const std::string& line) {
  RecordedMessage message;
  std::string name;
  std::uint32_t number = 0;
  std::string hex;
  std::istringstream words{line};
  words >> message.direction >> name >> number >> message.flags >> message.descriptors >> hex;
  ensure(!words.fail());
  message.id = vhost::Id{number};
  for (std::size_t at = 0; at + 1 < hex.size(); at += 2) {
    message.payload.push_back(static_cast<std::byte>(std::stoi(hex.substr(at, 2), nullptr, 16)));
  }
  return message;
}

// One file for all regions, each at its own offset.
void share_regions(VhostClient& client, std::size_t count) {
  const VhostMemory& memory = client.memory();
  std::vector<VhostRegion> regions;
  regions.reserve(count);
  const std::size_t each = memory.size() / count;
  while (regions.size() < count) regions.push_back(memory.region(regions.size() * each, each));
  client.connection().set_memory_table(regions, memory.file());
}

// Returns whether it has taken the acknowledgement too.
bool send_recorded(const RecordedMessage& message, VhostClient& client, std::uint64_t without) {
  VhostConnection& vmm = client.connection();
  vmm.wants_acks = (message.flags & vhost::kNeedReply) != 0;
  const auto queue = [&]() -> VhostQueue& { return client.queue(message.start<std::uint8_t>()); };
  switch (message.id) {
    case vhost::Id::set_features:
      client.set_features(message.start<std::uint64_t>() & ~without);
      break;
    case vhost::Id::set_mem_table:
      share_regions(client, message.descriptors);
      break;
    case vhost::Id::set_vring_addr:
      vmm.set_ring_addresses(queue());
      break;
    case vhost::Id::set_vring_base:
      vmm.set_ring(message.id, queue().index(), queue().available_index());
      break;
    case vhost::Id::set_vring_call:
      vmm.set_ring_fd(message.id, queue().index(), queue().call_fd());
      break;
    case vhost::Id::set_vring_kick:
      vmm.set_ring_fd(message.id, queue().index(), queue().kick_fd());
      break;
    case vhost::Id::set_inflight_fd:
      vmm.set_inflight(client.inflight());
      break;
    default:
      EXPECT_EQ(message.descriptors, 0U);
      vmm.send(message.id, message.payload, {}, message.flags);
      return false;
  }
  return vmm.wants_acks;
}

void expect_recorded(const RecordedMessage& message, VhostClient& client) {
  vhost::Reply reply = client.connection().receive();
  ASSERT_EQ(reply.header.id, message.id);
  ASSERT_EQ(reply.header.flags, message.flags);
  ASSERT_EQ(reply.fds.size(), message.descriptors);
  ASSERT_EQ(reply.payload.size(), message.payload.size());
  if (message.id == vhost::Id::get_inflight_fd) {
    client.inflight() = {reply.as<vhost::InflightShape>(), std::move(reply.fds.at(0))};
    return;
  }
  std::vector<std::byte> expected = message.payload;
  if (message.id == vhost::Id::get_config) {
    constexpr std::size_t kCapacityAt = 12;
    constexpr std::uint64_t kSectors = kDiskBytes / 512;
    std::memcpy(&expected[kCapacityAt], &kSectors, sizeof kSectors);
  }
  EXPECT_EQ(reply.payload, expected) << "the VMM may act on another answer; record it again";
}

}  // namespace

void replay(const std::string& recording, VhostClient& client, std::uint64_t without_features) {
  std::istringstream lines{os::read_file(os::Path{LAMELLA_RECORDINGS} / recording)};
  bool acknowledged = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('#')) continue;
    SCOPED_TRACE(line);
    const RecordedMessage message = parse_recorded(line);
    if (message.direction == '>') {
      acknowledged = send_recorded(message, client, without_features);
    } else if (!std::exchange(acknowledged, false)) {
      expect_recorded(message, client);
    }
  }
}

}  // namespace lamella::test
