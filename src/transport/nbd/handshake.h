#pragma once
#include <cstddef>
#include <string_view>
#include <vector>

#include "block/device.h"
#include "transport/nbd/state.h"
#include "transport/nbd/wire.h"

namespace lamella::transport::nbd {

// The fixed newstyle negotiation. It takes whole messages, appends its answers to `out`, and
// returns the phase that follows. It remembers nothing outside `negotiated`.
class Handshake {
 public:
  // Far more than a name and its queries need: the protocol limits each string to 4 KiB.
  static constexpr std::size_t kLargestOption = std::size_t{64} << 10;

  Handshake(const block::Device& device, std::string_view name, Negotiated& negotiated,
            std::vector<std::byte>& out) noexcept
      : device_(device), name_(name), negotiated_(negotiated), out_(out) {}

  Phase greet();
  Phase take_client_flags(Bytes flags);
  Phase take_option(Option option, Bytes data);

 private:
  void export_name();
  OptionReply list(Bytes data);
  OptionReply describe(Option option, Bytes data);
  OptionReply use_structured_replies(Bytes data);
  OptionReply match_contexts(Option option, Bytes data);
  std::uint16_t export_flags() const noexcept;

  template <typename... Fields>
  void append(Fields... fields);
  // The reply's data is the fields and then the text.
  template <typename... Fields>
  void reply(Option option, OptionReply type, std::string_view text, Fields... fields);

  const block::Device& device_;
  std::string_view name_;
  Negotiated& negotiated_;
  std::vector<std::byte>& out_;
};

}  // namespace lamella::transport::nbd
