// What the host and lamella-init say to each other over one virtio-serial port.
//
// A frame is an 8-byte header (kind, stream, two zero bytes, the payload's length as a
// little-endian u32) and its payload. A number travels as a payload of one such u32. A run goes:
//
//   guest: hello            host: argument... variable... [user] [directory] [window] start
//   both:  data, credit, end, refuse; host: signal, window; guest: heartbeat
//   guest: exited, unmounted, and the end of its two streams
//
// The guest may send `failure` at any time. A stream's sender keeps at most kStreamWindow bytes
// uncredited, so that each side can always read the port: a stalled stream holds up nothing else.
//
// lamella-init links no library of ours, so this file, channel.h and streams.h use only libstdc++.
#pragma once
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace lamella::vm {

inline constexpr std::uint32_t kProtocolVersion = 1;
inline constexpr std::size_t kFrameHeaderBytes = 8;
// The longest argument that Linux passes to a program.
inline constexpr std::size_t kLargestPayload = std::size_t{128} * 1024;
inline constexpr std::size_t kStreamWindow = std::size_t{512} * 1024;

enum class FrameKind : std::uint8_t {
  hello = 1,  // Number: kProtocolVersion. The same in every version.
  argument,   // The next word of the command.
  variable,   // "NAME=value".
  start,      // Number: the kStart flags.
  window,     // Number: rows << 16 | columns.
  signal,     // Number: a signal for the command's process group.
  data,       // Bytes of a stream.
  credit,     // Number: bytes of a stream that the receiver has passed on.
  end,        // The stream has no more bytes.
  refuse,     // Nobody reads the stream any longer.
  heartbeat,  // Once a second, except while the guest mounts or unmounts.
  exited,     // Number: the command's status.
  unmounted,  // All that the guest wrote is on its disk.
  failure,    // One line for the user.
  user,       // "USER[:GROUP]" to run the command as.
  directory,  // Where the command starts.
};

enum class Stream : std::uint8_t { input, output, error };

inline constexpr std::uint32_t kStartNetwork = 1U << 0U;
// Input and output are a terminal.
inline constexpr std::uint32_t kStartTerminal = 1U << 1U;
// Errors go to that terminal too.
inline constexpr std::uint32_t kStartErrorsOnTerminal = 1U << 2U;

// Starts a line on the kernel's console, for a failure that init cannot send as a frame.
inline constexpr std::string_view kConsolePrefix = "lamella-init: ";

// In the initramfs, kDriverLists/NAME lists the modules of a driver in load order, a path a line.
inline constexpr std::string_view kDriverLists = "/drivers";

// The other side broke the rules above.
class ProtocolError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Frame {
  FrameKind kind = FrameKind::hello;
  Stream stream = Stream::input;
  std::string payload;

  // Throws ProtocolError if the payload is no number.
  std::uint32_t number() const;
};

}  // namespace lamella::vm
