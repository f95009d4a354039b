// Sound messages and rings, with a few fields changed. The shared memory is the middle of a file,
// and its edges lie within pages, so that a stray access finds bytes and not a fault.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <filesystem>

#include "os/socket.h"
#include "support/mutation.h"
#include "support/settings.h"
#include "unit/vhost_user/rig.h"

namespace lamella::test {
namespace {

class FuzzVhost : public ::testing::Test {
 protected:
  using Words = std::vector<std::uint32_t>;
  struct Sent {
    std::uint32_t id;
    Words payload;
    std::vector<int> fds;
    std::uint32_t flags = vhost::kVersion;
    std::optional<std::uint32_t> claimed_size;
  };

  static constexpr std::uint32_t kFileBytes = 128 * 1024, kGuardBytes = 1024;
  static constexpr std::uint32_t kGivenBytes = kFileBytes - 2 * kGuardBytes;
  static constexpr std::uint64_t kGivenEnd = VhostMemory::kBase + kGuardBytes + kGivenBytes;
  static constexpr std::uint16_t kRingSize = 32;
  static constexpr std::size_t kFuzzedBytes = 32 * 1024;
  static constexpr std::byte kGuard{0xa5};

  // Runs `round` for each seed, on fresh memory. A good client must be served after each.
  void for_each_seed(const std::function<void()>& round) {
    rig_.on_loop([&] { rig_.device.bytes.resize(kFuzzedBytes); });
    const std::size_t descriptors = open_descriptors();
    for (auto seed = first_seed(); seed < first_seed() + seeds_ && !HasFailure(); ++seed) {
      SCOPED_TRACE("LAMELLA_SEED=" + std::to_string(seed));
      dice_ = Mutator{seed};
      VhostMemory memory{kFileBytes};
      memory_ = &memory;
      memory.allocate(kGuardBytes);
      for (const auto guard : guards()) std::ranges::fill(guard, kGuard);
      VhostQueue queue{memory, 0, kRingSize};
      queue_ = &queue;
      round();
      expect_round_trip(rig_, *rig_.connect({.memory_bytes = kFileBytes}));
    }
    rig_.await([&] { return rig_.server->clients() == 0 && open_descriptors() == descriptors; });
  }

  static std::size_t open_descriptors() {
    return std::ranges::distance(std::filesystem::directory_iterator{"/proc/self/fd"});
  }

  std::array<std::span<std::byte>, 2> guards() const {
    return {
        {{memory_->at(VhostMemory::kBase), kGuardBytes}, {memory_->at(kGivenEnd), kGuardBytes}}};
  }

  void expect_guards_untouched() {
    for (const auto guard : guards()) EXPECT_EQ(std::ranges::count(guard, kGuard), kGuardBytes);
    const auto disk = rig_.disk(0, kFuzzedBytes);
    EXPECT_EQ(::memmem(disk.data(), disk.size(), guards()[0].data(), 8), nullptr);
  }

  template <typename... Parts>
  static Words words(const Parts&... parts) {
    Words all((sizeof parts + ...) / sizeof(std::uint32_t));
    auto* at = reinterpret_cast<char*>(all.data());
    ((std::memcpy(at, &parts, sizeof parts), at += sizeof parts), ...);
    return all;
  }

  std::vector<Sent> start_up() const {
    const auto address = [](const void* at) { return reinterpret_cast<std::uint64_t>(at); };
    const VhostRegion given = memory_->region(kGuardBytes, kGivenBytes);
    return {{16, words(kAllProtocolFeatures)},
            {2, words(vhost::kVersion1 | vhost::kFlush | vhost::kIndirect)},
            {5, words(1U, 0U, given), {memory_->file()}},
            {8, {0, kRingSize}},
            {9, words(0U, 0U, address(queue_->table()), address(queue_->used()),
                      address(queue_->available()), 0UL)},
            {10, {0, 0}},
            {13, {0, 0}, {queue_->call_fd()}},
            {12, {0, 0}, {queue_->kick_fd()}}};
  }

  // Returns whether the connection has outlasted them, and closes it.
  bool send_all(const std::vector<Sent>& messages) {
    const VhostConnection connection{rig_.socket()};
    for (const Sent& one : messages) {
      const auto size = static_cast<std::uint32_t>(one.payload.size() * sizeof(std::uint32_t));
      Words whole{one.id, one.flags, one.claimed_size.value_or(size)};
      whole.insert(whole.end(), one.payload.begin(), one.payload.end());
      const auto bytes = std::as_bytes(std::span{whole});
      const std::size_t first = dice_.one_in(4) ? 1 + dice_.below(bytes.size()) : bytes.size();
      os::send_with_fds(connection.fd(), bytes.first(first), one.fds);
      os::send_with_fds(connection.fd(), bytes.subspan(first), {});
    }
    rig_.settle();
    const bool lasted = !os::peer_has_closed(connection.fd());
    ::shutdown(connection.fd(), SHUT_WR);
    EXPECT_TRUE(is_dropped(connection));
    return lasted;
  }

  // Returns false if the server may now have been given other memory.
  bool mutate_messages(std::vector<Sent>& messages, std::span<const int> odd_fds) {
    Sent& one = dice_.pick(messages);
    const bool names_memory = one.id == 5 || one.id == 32 || one.id == 37;
    switch (dice_.below(12)) {
      case 0:
        std::swap(one, dice_.pick(messages));
        return true;
      case 1:
        messages.insert(messages.begin() + dice_.below(messages.size()), Sent{one});
        return true;
      case 2:
        dice_.mutate(one.flags, vhost::kVersion | vhost::kNeedReply);
        return true;
      case 3:
        one.id = dice_.below(42);
        return false;
      case 4:
        dice_.mutate(one.claimed_size.emplace(one.payload.size() * 4), 268);
        return false;
      case 5:
        one.payload.resize(dice_.below(one.payload.size() + 3));
        break;
      case 6:
        one.fds.assign(dice_.one_in(2) ? 1 : dice_.below(12), dice_.pick(odd_fds));
        break;
      default:
        if (!one.payload.empty())
          dice_.mutate(dice_.pick(one.payload), dice_.one_in(2) ? 64 : 1024);
    }
    return !names_memory;
  }

  // Fills a slot's chain, directly or through a table, and gives its descriptors.
  std::span<VhostDescriptor> offer_request(unsigned slot) {
    constexpr std::array<std::uint32_t, 8> kTypes{0, 0, 1, 1, 4, 8, 11, 13};
    const std::uint32_t type = dice_.pick(kTypes);
    const auto bytes = static_cast<std::uint32_t>(type > 8 ? 16 : 512 * (1 + dice_.below(4)));
    const std::uint64_t buffer = dice_.one_in(3) ? kGivenEnd - bytes : memory_->allocate(bytes, 16);
    queue_->prepare(slot, type, 512 * dice_.below(60), buffer, bytes);
    queue_->push(slot);
    const std::span chain{queue_->table() + 3 * slot, 3};
    auto* header = memory_->at<virtio_blk_outhdr>(chain[0].address);
    if (dice_.one_in(8)) dice_.mutate(header->sector, kFuzzedBytes / 512);
    if (dice_.one_in(16)) dice_.mutate(header->type);
    if (type > 8)
      dice_.mutate(memory_->at<std::uint32_t>(buffer)[dice_.below(4)], kFuzzedBytes / 512);
    if (!dice_.one_in(3)) return chain;
    const std::uint64_t table = memory_->allocate(chain.size_bytes(), 16);
    write_chain(memory_->at<VhostDescriptor>(table), chain);
    chain[0] = {table, static_cast<std::uint32_t>(chain.size_bytes()), VhostDescriptor::kIndirect};
    return dice_.one_in(3) ? chain.first(1) : std::span{memory_->at<VhostDescriptor>(table), 3};
  }

  void mutate_descriptor(VhostDescriptor& descriptor) {
    const std::array edges{kGivenEnd, kGivenEnd - descriptor.length, kGivenEnd - kGivenBytes};
    switch (dice_.below(6)) {
      case 0:
        descriptor.flags ^= 1U << dice_.below(3);
        break;
      case 1:
        dice_.mutate(descriptor.next, kRingSize);
        break;
      case 2:
        dice_.mutate(descriptor.length, kGivenEnd - descriptor.address);
        break;
      default:
        dice_.mutate(descriptor.address, dice_.pick(edges));
    }
  }

  Rig rig_;
  const std::uint64_t seeds_ = seed_count(is_full_size() ? 10'000 : 300);
  Mutator dice_{0};
  VhostMemory* memory_ = nullptr;
  VhostQueue* queue_ = nullptr;
};

TEST_F(FuzzVhost, Messages) {
  const os::Fd small = os::make_memory_file("small", 100);
  const os::Fd directory = os::open_file("/", O_RDONLY);
  const os::Fd event{::eventfd(0, EFD_CLOEXEC)};
  const auto [ours, theirs] = os::connected_pair(SOCK_STREAM);
  const std::array odd_fds{small.get(), directory.get(), event.get(), theirs.get()};
  const vhost::Inflight inflight = VhostConnection{rig_.socket()}.get_inflight(1, kRingSize);
  rig_.settle();
  std::uint64_t served = 0;
  std::uint64_t dropped = 0;
  for_each_seed([&] {
    const VhostRegion given = memory_->region(kGuardBytes, kGivenBytes);
    const std::vector<Sent> others{{1},
                                   {3},
                                   {4},
                                   {15},
                                   {17},
                                   {36},
                                   {11, {0, 0}},
                                   {18, {0, 1}},
                                   {21, {}, {theirs.get()}},
                                   {24, Words{0, 8, 0, 0, 0}},
                                   {25, {32, 1, 0, 0}},
                                   {31, words(inflight.shape)},
                                   {32, words(inflight.shape), {inflight.file.get()}},
                                   {38, words(0UL, given)},
                                   {37, words(0UL, given), {memory_->file()}}};
    std::vector<Sent> messages = start_up();
    for (auto left = dice_.below(5); left > 0; --left) {
      messages.insert(messages.begin() + dice_.below(messages.size() + 1), dice_.pick(others));
    }
    bool same_memory = true;
    for (auto left = 1 + dice_.below(2); left > 0; --left) {
      same_memory &= mutate_messages(messages, odd_fds);
    }
    for (unsigned slot = 0; slot < 3; ++slot) offer_request(slot);
    queue_->kick();
    dropped += send_all(messages) ? 0 : 1;
    served += queue_->finished() > 0 ? 1 : 0;
    if (same_memory) expect_guards_untouched();
    rig_.on_loop([&] { std::ranges::fill(rig_.device.bytes, std::byte{}); });
  });
  EXPECT_GE(served, seeds_ / 20);
  EXPECT_GE(dropped, seeds_ / 20);
}

TEST_F(FuzzVhost, Rings) {
  std::uint64_t served = 0;
  std::uint64_t dropped = 0;
  for_each_seed([&] {
    for (unsigned slot = 0; slot < queue_->slots(); ++slot) {
      auto chain = offer_request(slot);
      if (dice_.one_in(3)) mutate_descriptor(dice_.pick(chain));
    }
    queue_->kick();
    if (dice_.one_in(6)) dice_.mutate(queue_->available()[dice_.below(12)], kRingSize);
    if (dice_.one_in(12)) dice_.mutate(queue_->used()[1]);
    dropped += send_all(start_up()) ? 0 : 1;
    served += queue_->finished() == queue_->slots() ? 1 : 0;
    expect_guards_untouched();
  });
  EXPECT_GE(served, seeds_ / 20);
  EXPECT_GE(dropped, seeds_ / 20);
}

}  // namespace
}  // namespace lamella::test
