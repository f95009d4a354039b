#include "support/verifying_load.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "os/error.h"

namespace lamella::test {
namespace {

using Kind = LoadTarget::Kind;

constexpr std::uint64_t kSector = 512;
constexpr std::uint64_t kSectorWords = kSector / sizeof(std::uint64_t);
constexpr std::uint64_t kSectors = VerifyingLoad::kBytes / kSector;
// A word is its version above its index.
constexpr unsigned kIndexBits = 24;

}  // namespace

VerifyingLoad::VerifyingLoad(LoadTarget& target, std::uint64_t seed)
    : target_(target), random_(seed), floors_(kSectors), zeroings_(kSectors) {}

LoadTarget::Job VerifyingLoad::choose() {
  const std::uint64_t dice = random_() % 200;
  if (dice == 0) return {Kind::flush, 0, 0};
  const Kind kind = dice < 4 ? Kind::zero : dice < 100 ? Kind::write : Kind::read;
  // A few are larger than a socket's buffer, and half crowd into one corner.
  const std::uint64_t most = random_() % 128 == 0 ? LoadTarget::kLargestBytes / kSector : 24;
  const std::uint64_t sectors = 1 + random_() % most;
  const std::uint64_t first = random_() % (random_() % 2 == 0 ? 256 : kSectors - sectors + 1);
  return {kind, first * kSector, static_cast<std::uint32_t>(sectors * kSector)};
}

void VerifyingLoad::step() {
  for (unsigned slot = 0; slot < slots_.size(); ++slot) {
    if (!slots_[slot]) begin(slot, choose());
  }
  if (random_() % 16 == 0) target_.stir(random_());
  for (const unsigned slot : target_.reap()) end(slot);
}

void VerifyingLoad::begin(unsigned slot, const LoadTarget::Job& job) {
  Pending& pending = slots_[slot].emplace(Pending{job, ++now_, writes_.size()});
  const std::uint64_t first = job.offset / kSector;
  const std::uint64_t sectors = job.bytes / kSector;
  std::uint64_t* words = target_.buffer(slot);
  if (job.kind == Kind::read) {
    pending.floors.assign(&floors_[first], &floors_[first] + sectors);
    std::memset(words, 0xff, job.bytes);
  } else if (job.kind == Kind::write) {
    const std::uint64_t start = pending.version << kIndexBits | first * kSectorWords;
    for (std::uint64_t i = 0; i < sectors * kSectorWords; ++i) words[i] = start + i;
    writes_.push_back({job});
  } else {
    for (Zeroing& zeroing : std::span{zeroings_}.subspan(first, sectors)) ++zeroing.pending;
  }
  target_.submit(slot, job);
}

void VerifyingLoad::end(unsigned slot) {
  if (slot >= slots_.size() || !slots_[slot]) fail(ErrorCode::failed, "a request finished twice");
  const Pending pending = std::move(*slots_[slot]);
  slots_[slot].reset();
  const LoadTarget::Job& job = pending.job;
  ++finished_;
  ++now_;
  if (job.kind == Kind::read) {
    check(job.offset, target_.buffer(slot), pending.floors);
    return;
  }
  if (job.kind == Kind::write) {
    writes_[pending.version].finished_at = now_;
    // A late repeat would find other bytes in a guest's buffer too.
    std::memset(target_.buffer(slot), 0xff, job.bytes);
  }
  for (auto sector = job.offset / kSector; sector < (job.offset + job.bytes) / kSector; ++sector) {
    floors_[sector] = std::max(floors_[sector], pending.began_at);
    if (job.kind == Kind::zero) zeroings_[sector] = {zeroings_[sector].pending - 1, now_};
  }
}

void VerifyingLoad::drain() {
  while (std::ranges::any_of(slots_, &std::optional<Pending>::has_value)) {
    for (const unsigned slot : target_.reap()) end(slot);
  }
}

void VerifyingLoad::finish() {
  drain();
  for (std::uint64_t offset = 0; offset < kBytes; offset += LoadTarget::kLargestBytes) {
    begin(0, {Kind::read, offset, LoadTarget::kLargestBytes});
    drain();
  }
}

bool VerifyingLoad::may_hold(std::uint64_t sector, std::uint64_t version,
                             std::uint64_t floor) const {
  if (version == 0) return zeroings_[sector].pending > 0 || zeroings_[sector].finished_at > floor;
  if (version >= writes_.size()) return false;
  const Write& write = writes_[version];
  return sector * kSector - write.job.offset < write.job.bytes && write.finished_at > floor;
}

// Word by word, since a read beside a write may see a part of it.
void VerifyingLoad::check(std::uint64_t offset, const std::uint64_t* words,
                          const Floors& floors) const {
  std::uint64_t index = offset / sizeof *words;
  for (const std::uint64_t floor : floors) {
    std::uint64_t accepted = UINT64_MAX;
    for (std::uint64_t i = 0; i < kSectorWords; ++i, ++index, ++words) {
      const std::uint64_t version = *words >> kIndexBits;
      if (*words != (version == 0 ? 0 : version << kIndexBits | index) ||
          (version != accepted && !may_hold(index / kSectorWords, version, floor))) {
        fail(ErrorCode::damaged, "byte {} holds {:#x}, which is stale or misplaced",
             index * sizeof *words, *words);
      }
      accepted = version;
    }
  }
}

void VerifyingLoad::check_copy(const os::Path& file, const Floors& floors) const {
  const std::string bytes = os::read_file(file);
  if (bytes.size() < kBytes) fail(ErrorCode::damaged, "{} is too short", file.native());
  std::vector<std::uint64_t> words(kSectors * kSectorWords);
  std::memcpy(words.data(), bytes.data(), kBytes);
  check(0, words.data(), floors);
}

}  // namespace lamella::test
