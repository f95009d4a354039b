// The numbers and byte order of the NBD protocol. <linux/nbd.h> lacks the handshake, structured
// replies and half of the commands.
#pragma once
#include <cstddef>
#include <cstdint>
#include <span>

namespace lamella::transport::nbd {

using Bytes = std::span<const std::byte>;

inline constexpr std::uint64_t kGreetingMagic = 0x4e42444d41474943;
inline constexpr std::uint64_t kOptionMagic = 0x49484156454f5054;
inline constexpr std::uint64_t kOptionReplyMagic = 0x0003e889045565a9;
inline constexpr std::uint32_t kRequestMagic = 0x25609513;
inline constexpr std::uint32_t kSimpleReplyMagic = 0x67446698;
inline constexpr std::uint32_t kChunkMagic = 0x668e33ef;

inline constexpr std::size_t kClientFlagsBytes = 4;
inline constexpr std::size_t kOptionHeaderBytes = 16;
inline constexpr std::size_t kRequestHeaderBytes = 28;
inline constexpr std::size_t kExportNamePadding = 124;
inline constexpr std::uint32_t kLargestPayload = 32 << 20;

// Each enumeration is as wide as its field.
enum class Option : std::uint32_t {
  export_name = 1,
  abort = 2,
  list = 3,
  info = 6,
  go = 7,
  structured_reply = 8,
  list_meta_context = 9,
  set_meta_context = 10,
};

enum class OptionReply : std::uint32_t {
  ack = 1,
  server = 2,
  info = 3,
  meta_context = 4,
  unsupported = 0x8000'0001,
  invalid = 0x8000'0003,
};

enum class Info : std::uint16_t { size_and_flags = 0, name = 1, block_size = 3 };

enum class CommandType : std::uint16_t {
  read = 0,
  write = 1,
  disconnect = 2,
  flush = 3,
  trim = 4,
  cache = 5,
  write_zeroes = 6,
  block_status = 7,
};

enum class Chunk : std::uint16_t { offset_data = 1, block_status = 5, error = 0x8001 };

enum class Errno : std::uint32_t {
  none = 0,
  not_permitted = 1,
  io = 5,
  no_memory = 12,
  invalid = 22,
  no_space = 28,
};

namespace handshake_flag {
inline constexpr std::uint16_t kFixedNewstyle = 1 << 0;
inline constexpr std::uint16_t kNoZeroes = 1 << 1;
inline constexpr std::uint16_t kAll = kFixedNewstyle | kNoZeroes;
}  // namespace handshake_flag

namespace export_flag {
inline constexpr std::uint16_t kHasFlags = 1 << 0;
inline constexpr std::uint16_t kReadOnly = 1 << 1;
inline constexpr std::uint16_t kFlush = 1 << 2;
inline constexpr std::uint16_t kFua = 1 << 3;
inline constexpr std::uint16_t kTrim = 1 << 5;
inline constexpr std::uint16_t kWriteZeroes = 1 << 6;
inline constexpr std::uint16_t kDontFragment = 1 << 7;
inline constexpr std::uint16_t kMultiConn = 1 << 8;
inline constexpr std::uint16_t kCache = 1 << 10;
inline constexpr std::uint16_t kFastZero = 1 << 11;
}  // namespace export_flag

namespace command_flag {
inline constexpr std::uint16_t kFua = 1 << 0;
inline constexpr std::uint16_t kNoHole = 1 << 1;
inline constexpr std::uint16_t kDontFragment = 1 << 2;
inline constexpr std::uint16_t kOnlyOne = 1 << 3;
inline constexpr std::uint16_t kFastZero = 1 << 4;
}  // namespace command_flag

inline constexpr std::uint16_t kChunkDone = 1;
// Ours to choose: the id of base:allocation, the only context.
inline constexpr std::uint32_t kAllocationContext = 1;
inline constexpr std::uint32_t kExtentHole = 1 << 0;
inline constexpr std::uint32_t kExtentZero = 1 << 1;

// Writes the fields big-endian, each as wide as its type, and returns their end.
template <typename... Fields>
std::byte* encode(std::byte* out, Fields... fields) noexcept {
  const auto put = [&out](auto field) {
    for (std::size_t left = sizeof field; left > 0; --left) {
      *out++ = static_cast<std::byte>(static_cast<std::uint64_t>(field) >> (8 * (left - 1)));
    }
  };
  (put(fields), ...);
  return out;
}

// Reads big-endian fields. Past the end it gives zeros, and is never exhausted() again.
class Decoder {
 public:
  explicit Decoder(Bytes bytes) noexcept : rest_(bytes) {}

  Bytes bytes(std::size_t count) noexcept {
    overran_ |= count > rest_.size();
    if (overran_) return {};
    const Bytes taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  template <typename Field>
  Field next() noexcept {
    std::uint64_t value = 0;
    for (const std::byte b : bytes(sizeof(Field)))
      value = value << 8 | std::to_integer<unsigned>(b);
    return static_cast<Field>(value);
  }

  bool overran() const noexcept { return overran_; }
  // Whether the fields read so far were exactly the whole.
  bool exhausted() const noexcept { return !overran_ && rest_.empty(); }

 private:
  Bytes rest_;
  bool overran_ = false;
};

struct RequestHeader {
  std::uint32_t magic;
  std::uint16_t flags;
  CommandType type;
  std::uint64_t cookie;
  std::uint64_t offset;
  std::uint32_t length;

  static RequestHeader decode(Bytes bytes) noexcept {
    Decoder in{bytes};
    return {in.next<std::uint32_t>(), in.next<std::uint16_t>(), in.next<CommandType>(),
            in.next<std::uint64_t>(), in.next<std::uint64_t>(), in.next<std::uint32_t>()};
  }
};

struct OptionHeader {
  std::uint64_t magic;
  Option option;
  std::uint32_t length;

  static OptionHeader decode(Bytes bytes) noexcept {
    Decoder in{bytes};
    return {in.next<std::uint64_t>(), in.next<Option>(), in.next<std::uint32_t>()};
  }
};

}  // namespace lamella::transport::nbd
