#include "image/files/records.h"

#include <unistd.h>

#include <cstring>

#include "os/blamed_error.h"

namespace lamella::image::files {
namespace {

struct Header {
  Kind kind;
  std::uint32_t length;
  std::uint64_t value;
};

}  // namespace

void append_record(std::string& out, const Record& record) {
  ensure(record.payload.size() <= kLargestPayload);
  const Header header{record.kind, static_cast<std::uint32_t>(record.payload.size()), record.value};
  out += text_of(std::as_bytes(std::span{&header, 1}));
  out += record.payload;
}

bool Inbox::fill_from(int fd) {
  if (start_ > 0) {
    std::memmove(bytes_.data(), bytes_.data() + start_, end_ - start_);
    end_ -= std::exchange(start_, 0);
  }
  const ssize_t got = TEMP_FAILURE_RETRY(::read(fd, bytes_.data() + end_, bytes_.size() - end_));
  if (got <= 0) return false;
  end_ += static_cast<std::size_t>(got);
  return true;
}

std::optional<Record> Inbox::next() {
  Header header{};
  if (end_ - start_ < sizeof header) return std::nullopt;
  std::memcpy(&header, bytes_.data() + start_, sizeof header);
  if (header.length > kLargestPayload || header.kind > Kind::done) fail_as_nonsense();
  if (end_ - start_ < sizeof header + header.length) return std::nullopt;
  const std::string_view payload{bytes_.data() + start_ + sizeof header, header.length};
  start_ += sizeof header + header.length;
  return Record{header.kind, header.value, payload};
}

std::string Entry::encoded() const {
  return std::string{text_of(std::as_bytes(std::span{&facts, 1}))} + name + '\0' + link_target;
}

Entry Entry::decode(std::string_view payload) {
  const std::size_t divide = payload.find('\0', sizeof(Facts));
  if (divide == std::string_view::npos) fail_as_nonsense();
  Entry entry;
  std::memcpy(&entry.facts, payload.data(), sizeof(Facts));
  entry.name = payload.substr(sizeof(Facts), divide - sizeof(Facts));
  entry.link_target = payload.substr(divide + 1);
  return entry;
}

void fail_as_nonsense() {
  fail_on_input(ErrorCode::damaged,
                "the file system's reader sent nonsense; check the disk with e2fsck");
}

}  // namespace lamella::image::files
