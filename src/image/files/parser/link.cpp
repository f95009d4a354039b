#include "image/files/parser/link.h"

#include <chrono>

#include "os/error.h"
#include "os/files.h"

namespace lamella::image::files {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kBatchBytes = std::size_t{128} << 10;

std::string& outbox() {
  static std::string bytes;
  return bytes;
}

}  // namespace

void send(const Record& record) {
  append_record(outbox(), record);
  if (outbox().size() >= kBatchBytes) flush_records();
}

void flush_records() {
  os::write_all(STDOUT_FILENO, outbox());
  outbox().clear();
}

Record receive() {
  static Inbox inbox;
  for (;;) {
    if (const auto record = inbox.next()) return *record;
    if (!inbox.fill_from(STDIN_FILENO)) fail(ErrorCode::cancelled, "the daemon left; try again");
  }
}

void show_life() {
  static auto last = std::chrono::steady_clock::now();
  const auto now = std::chrono::steady_clock::now();
  if (now - last < 200ms) return;
  last = now;
  send({Kind::alive});
  flush_records();
}

}  // namespace lamella::image::files
