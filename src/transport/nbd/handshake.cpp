#include "transport/nbd/handshake.h"

namespace lamella::transport::nbd {
namespace {

constexpr std::string_view kAllocationName = "base:allocation";
constexpr std::string_view kBaseNamespace = "base:";

std::string_view next_string(Decoder& in) {
  const Bytes bytes = in.bytes(in.next<std::uint32_t>());
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

template <typename... Fields>
void Handshake::append(Fields... fields) {
  const std::size_t at = out_.size();
  out_.resize(at + (sizeof fields + ...));
  encode(out_.data() + at, fields...);
}

template <typename... Fields>
void Handshake::reply(Option option, OptionReply type, std::string_view text, Fields... fields) {
  const auto length = static_cast<std::uint32_t>((text.size() + ... + sizeof fields));
  append(kOptionReplyMagic, option, type, length, fields...);
  for (const char letter : text) out_.push_back(static_cast<std::byte>(letter));
}

Phase Handshake::greet() {
  append(kGreetingMagic, kOptionMagic, handshake_flag::kAll);
  return Phase::client_flags;
}

Phase Handshake::take_client_flags(Bytes flags) {
  const auto bits = Decoder{flags}.next<std::uint32_t>();
  if ((bits & ~std::uint32_t{handshake_flag::kAll}) != 0) return Phase::closing;
  negotiated_.no_zeroes = (bits & handshake_flag::kNoZeroes) != 0;
  return Phase::options;
}

Phase Handshake::take_option(Option option, Bytes data) {
  OptionReply verdict = OptionReply::unsupported;
  switch (option) {
    case Option::export_name:
      export_name();
      return Phase::requests;
    case Option::abort:
      reply(option, OptionReply::ack, {});
      return Phase::closing;
    case Option::list:
      verdict = list(data);
      break;
    case Option::info:
    case Option::go:
      verdict = describe(option, data);
      break;
    case Option::structured_reply:
      verdict = use_structured_replies(data);
      break;
    case Option::list_meta_context:
    case Option::set_meta_context:
      verdict = match_contexts(option, data);
      break;
  }
  reply(option, verdict, {});
  return option == Option::go && verdict == OptionReply::ack ? Phase::requests : Phase::options;
}

void Handshake::export_name() {
  append(device_.size(), export_flags());
  if (!negotiated_.no_zeroes) out_.resize(out_.size() + kExportNamePadding);
}

OptionReply Handshake::list(Bytes data) {
  if (!data.empty()) return OptionReply::invalid;
  reply(Option::list, OptionReply::server, name_, static_cast<std::uint32_t>(name_.size()));
  return OptionReply::ack;
}

OptionReply Handshake::describe(Option option, Bytes data) {
  Decoder in{data};
  next_string(in);  // Every name means this export.
  bool wants_name = false;
  for (auto left = in.next<std::uint16_t>(); left > 0 && !in.overran(); --left) {
    wants_name |= in.next<Info>() == Info::name;
  }
  if (!in.exhausted()) return OptionReply::invalid;

  reply(option, OptionReply::info, {}, Info::size_and_flags, device_.size(), export_flags());
  reply(option, OptionReply::info, {}, Info::block_size, std::uint32_t{1},
        std::uint32_t{block::kBlockBytes}, kLargestPayload);
  if (wants_name) reply(option, OptionReply::info, name_, Info::name);
  return OptionReply::ack;
}

OptionReply Handshake::use_structured_replies(Bytes data) {
  if (!data.empty()) return OptionReply::invalid;
  negotiated_.structured_replies = true;
  return OptionReply::ack;
}

OptionReply Handshake::match_contexts(Option option, Bytes data) {
  const bool selecting = option == Option::set_meta_context;
  if (selecting) {
    negotiated_.allocation_context = false;  // Even a refused choice replaces the earlier one.
    if (!negotiated_.structured_replies) return OptionReply::invalid;
  }
  Decoder in{data};
  next_string(in);
  auto left = in.next<std::uint32_t>();
  // Only a listing has wildcards: a bare namespace, or no query at all.
  bool matched = !selecting && left == 0;
  for (; left > 0 && !in.overran(); --left) {
    const std::string_view query = next_string(in);
    matched |= query == kAllocationName || (!selecting && query == kBaseNamespace);
  }
  if (!in.exhausted()) return OptionReply::invalid;

  if (matched) {
    reply(option, OptionReply::meta_context, kAllocationName, selecting ? kAllocationContext : 0);
    negotiated_.allocation_context |= selecting;
  }
  return OptionReply::ack;
}

std::uint16_t Handshake::export_flags() const noexcept {
  using namespace export_flag;
  // All connections share one device, so a flush on any of them covers them all.
  std::uint16_t flags = kHasFlags | kFlush | kCache | kMultiConn;
  flags |= device_.read_only() ? kReadOnly : kFua | kTrim | kWriteZeroes | kFastZero;
  if (negotiated_.structured_replies) flags |= kDontFragment;
  return flags;
}

}  // namespace lamella::transport::nbd
