// Whole conversations, sound but for a few fields or bytes.
#include <algorithm>
#include <array>
#include <string_view>

#include "support/mutation.h"
#include "support/settings.h"
#include "unit/nbd/raw_client.h"

namespace lamella::test {
namespace {

class FuzzNbd : public NbdRig {
 protected:
  static constexpr std::size_t kFuzzedDiskBytes = 64 * 1024;

  // Now and then it is not the value that was meant.
  template <typename Field>
  Field mostly(Field value, std::uint64_t limit = 0) {
    if (dice_.one_in(25)) dice_.mutate(value, limit);
    return value;
  }

  Data text(std::string_view letters) {
    const auto bytes = std::as_bytes(std::span{letters});
    return pack(mostly<std::uint32_t>(bytes.size())) + Data(bytes.begin(), bytes.end());
  }

  Data any_option(std::uint32_t id) {
    Data data;
    if (id == 6 || id == 7) data = text("name") + pack(mostly<std::uint16_t>(1), std::uint16_t{1});
    if (id == 9 || id == 10)
      data = text("") + pack(mostly(2U)) + text("base:allocation") + text("x:");
    return pack(mostly<std::uint64_t>(0x49484156454f5054), mostly(id),
                mostly<std::uint32_t>(data.size(), 64 * 1024)) +
           data;
  }

  Data any_request(std::uint64_t cookie) {
    constexpr std::array<std::uint16_t, 9> kCommands{0, 0, 1, 1, 3, 4, 5, 6, 7};
    const std::uint16_t command = dice_.pick(kCommands);
    const auto length = static_cast<std::uint32_t>(1 + dice_.below(5000));
    const std::uint64_t offset = dice_.below(kFuzzedDiskBytes);
    return pack(dice_.one_in(4) ? mostly(0x25609513U) : 0x25609513U, mostly<std::uint16_t>(0),
                mostly(command), cookie, mostly(offset, kFuzzedDiskBytes),
                mostly(length, dice_.one_in(2) ? kFuzzedDiskBytes - offset : 32 * kMiB)) +
           Data(command == 1 ? length : 0, static_cast<std::byte>(cookie));
  }

  Data conversation() {
    Data stream = pack(mostly(3U));
    for (const std::uint32_t id : {3, 8, 9, 10, 6}) {
      if (dice_.one_in(2)) stream = std::move(stream) + any_option(id);
    }
    stream = std::move(stream) + any_option(dice_.one_in(2) ? 1 : 7);
    for (auto left = dice_.below(12); left > 0; --left)
      stream = std::move(stream) + any_request(left);
    if (dice_.one_in(8)) dice_.pick(stream) = static_cast<std::byte>(dice_.below(256));
    if (dice_.one_in(8)) stream.resize(dice_.below(stream.size()));
    return stream;
  }

  // Returns all that the server says, which must come to an end.
  Data converse(const Data& stream) {
    const RawClient client{socket};
    for (std::size_t at = 0, piece = 0; at < stream.size(); at += piece) {
      piece = 1 + dice_.below(stream.size() - at);
      ::send(client.fd(), &stream[at], piece, MSG_NOSIGNAL);
    }
    ::shutdown(client.fd(), SHUT_WR);
    Data heard;
    std::array<std::byte, 16384> piece{};
    ssize_t got = 0;
    while ((got = ::recv(client.fd(), piece.data(), piece.size(), 0)) > 0) {
      heard.insert(heard.end(), piece.begin(), piece.begin() + got);
    }
    EXPECT_TRUE(got == 0 || errno == ECONNRESET);
    return heard;
  }

  static const std::byte* find(std::span<const std::byte> bytes, const Data& wanted) {
    return static_cast<const std::byte*>(
        ::memmem(bytes.data(), bytes.size(), wanted.data(), wanted.size()));
  }

  // Takes over the ranges that anything like a request for a change names, wherever it stands.
  static void allow_changes(std::span<const std::byte> stream, const Data& now, Data& expected) {
    while (const std::byte* header = find(stream, pack(0x25609513U))) {
      stream = stream.subspan(header - stream.data());
      if (stream.size() < 28) return;
      const auto field = [&](std::size_t at, std::size_t width) {
        std::uint64_t value = 0;
        for (const std::byte b : stream.subspan(at, width)) value = value << 8 | unsigned(b);
        return value;
      };
      const std::uint64_t command = field(6, 2), offset = field(16, 8), length = field(24, 4);
      if ((command == 1 || command == 4 || command == 6) && offset < now.size() &&
          length <= now.size() - offset) {
        std::copy_n(&now[offset], length, &expected[offset]);
      }
      stream = stream.subspan(1);
    }
  }

  Mutator dice_{0};
};

TEST_F(FuzzNbd, Conversations) {
  Data expected = noise(kFuzzedDiskBytes, 0);
  on_loop([&] { device.bytes = expected; });
  const RawClient bystander{socket};
  bystander.begin_requests();
  const Data secret(8192, std::byte{0xa5});
  const std::uint64_t seeds = seed_count(is_full_size() ? 30'000 : 600);
  std::uint64_t changed = 0;
  for (auto seed = first_seed(); seed < first_seed() + seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE("LAMELLA_SEED=" + std::to_string(seed));
    dice_ = Mutator{seed};
    // A refused write leaves the bystander's bytes in a buffer that the next client gets.
    const auto length = static_cast<std::uint32_t>(4096 << dice_.below(2));
    bystander.send(request(1, seed, kFuzzedDiskBytes, length) +
                   Data(&secret[0], &secret[0] + length));
    ASSERT_EQ(bystander.receive(16), simple_reply(seed, 28));

    const Data stream = conversation();
    EXPECT_EQ(find(converse(stream), Data(16, secret[0])), nullptr);
    bystander.send(request(0, seed, 0, kFuzzedDiskBytes));
    ASSERT_EQ(bystander.receive(16), simple_reply(seed));
    const Data now = bystander.receive(kFuzzedDiskBytes);
    changed += now != expected ? 1 : 0;
    allow_changes(stream, now, expected);
    EXPECT_TRUE(now == expected);
    EXPECT_EQ(find(now, Data(16, secret[0])), nullptr);
  }
  EXPECT_GE(changed, seeds / 5) << "too few conversations got as far as a write";
  EXPECT_EQ(clients(), 1);
}

}  // namespace
}  // namespace lamella::test
