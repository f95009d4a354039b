#include "transport/nbd/transmission.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace lamella::transport::nbd {
namespace {

constexpr std::size_t kMostStarted = 512;
constexpr std::size_t kBudgetBytes = std::size_t{4} << 20;

}  // namespace

void Transmission::add(const RequestHeader& header, Negotiated negotiated, Buffer payload) {
  Entry& entry = waiting_.emplace_back(header, negotiated, std::move(payload));
  entry.owner = this;
  entry.place = std::prev(waiting_.end());
}

bool Transmission::has_room() const noexcept {
  return held_bytes_ < kBudgetBytes && running_.size() + answered_.size() < kMostStarted;
}

void Transmission::start_waiting() noexcept {
  while (can_start()) {
    Entry& entry = waiting_.front();
    if (discarding_ && entry.only_asks()) {
      waiting_.pop_front();
      continue;
    }
    running_.splice(running_.end(), waiting_, entry.place);
    const Errno refusal = entry.prepare(device_, pool_);
    held_bytes_ += entry.held_bytes();
    if (refusal == Errno::none) {
      device_.submit(entry);
    } else {
      answer(entry, refusal);
    }
  }
}

void Transmission::answer(Entry& entry, Errno error) noexcept {
  held_bytes_ -= entry.held_bytes();
  entry.conclude(error);
  held_bytes_ += entry.held_bytes();
  answered_.splice(answered_.end(), running_, entry.place);
  if (discarding_) drop_first_reply();
  on_answered_();
}

std::size_t Transmission::gather_replies(std::span<iovec> parts) noexcept {
  std::size_t used = 0;
  std::size_t skip = sent_of_first_reply_;
  for (Entry& entry : answered_) {
    for (const iovec& part : entry.reply()) {
      if (used == parts.size()) return used;
      const std::size_t skipped = std::min(skip, part.iov_len);
      skip -= skipped;
      if (skipped == part.iov_len) continue;
      parts[used++] = {static_cast<std::byte*>(part.iov_base) + skipped, part.iov_len - skipped};
    }
  }
  return used;
}

void Transmission::mark_sent(std::size_t bytes) noexcept {
  sent_of_first_reply_ += bytes;
  while (!answered_.empty()) {
    const auto [header, payload] = answered_.front().reply();
    const std::size_t whole = header.iov_len + payload.iov_len;
    if (sent_of_first_reply_ < whole) return;
    sent_of_first_reply_ -= whole;
    drop_first_reply();
  }
}

void Transmission::discard_replies() noexcept {
  discarding_ = true;
  while (!answered_.empty()) drop_first_reply();
}

void Transmission::drop_first_reply() noexcept {
  held_bytes_ -= answered_.front().held_bytes();
  answered_.pop_front();
}

}  // namespace lamella::transport::nbd
