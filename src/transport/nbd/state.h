// The layout of the NBD server's state file.
#pragma once
#include <array>
#include <cstddef>
#include <cstdint>

#include "transport/nbd/wire.h"

namespace lamella::transport::nbd {

// What the client sends next.
enum class Phase : std::uint8_t {
  unused,  // No connection.
  client_flags,
  options,
  requests,
  closing,  // Nothing more is read. What was received still runs and is answered.
};

struct Negotiated {
  bool no_zeroes;
  bool structured_replies;
  bool allocation_context;
};

// Every message is a header, whose size follows from the phase, and a payload.
struct Incoming {
  std::array<std::byte, kRequestHeaderBytes> header;
  std::uint32_t header_received;
  std::uint32_t payload_bytes;
  std::uint32_t payload_received;
};

struct ConnectionState {
  Phase phase;
  Negotiated negotiated;
  Incoming incoming;
};

struct State {
  static constexpr std::uint64_t kLayoutTag = 0x6e62'6400'0000'0001;  // "nbd", version 1.
  static constexpr std::size_t kMostConnections = 256;

  std::array<ConnectionState, kMostConnections> connections;
  // One batch from one socket. It is always parsed to its end, so all connections share it.
  std::array<std::byte, std::size_t{64} << 10> inbox;
};

}  // namespace lamella::transport::nbd
