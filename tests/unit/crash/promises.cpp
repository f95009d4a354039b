#include "unit/crash/promises.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "unit/crash/file_system.h"

namespace lamella::crash {
namespace {

constexpr std::uint32_t kRubbish = UINT32_MAX;

// These are empty if it fits.
std::string misfit_of(const Expected& expected, const Volume& seen, Loss loss) {
  if (seen.is_disk != expected.is_disk || seen.sectors.size() != expected.sectors.size()) {
    return "has the wrong kind or size";
  }
  for (std::size_t i = 0; i < seen.sectors.size(); ++i) {
    const std::pair sector{i, seen.sectors[i]};
    if (seen.sectors[i] == expected.sectors[i] || expected.unfinished.contains(sector) ||
        (loss == Loss::unflushed && expected.unflushed.contains(sector))) {
      continue;
    }
    return fmt::format("has {} in sector {} in place of {}", seen.sectors[i], i,
                       expected.sectors[i]);
  }
  return {};
}

std::string misfit_of(const Outcome& outcome, const Seen& seen, Loss loss) {
  if (outcome.has_store != seen.has_store) return "the store's setting is wrong";
  for (const auto& [name, volume] : seen.volumes) {
    if (!outcome.volumes.contains(name)) return fmt::format("'{}' should not be there", name);
  }
  for (const auto& [name, expected] : outcome.volumes) {
    const auto found = seen.volumes.find(name);
    const std::string misfit =
        found != seen.volumes.end() ? misfit_of(expected, found->second, loss) : "is gone";
    if (!misfit.empty()) return fmt::format("'{}' {}", name, misfit);
  }
  return {};
}

}  // namespace

std::vector<std::byte> bytes_of(const Sectors& sectors) {
  std::vector<std::byte> bytes(sectors.size() * kSectorBytes);
  for (std::size_t i = 0; i < sectors.size(); ++i) {
    std::fill_n(reinterpret_cast<std::uint32_t*>(&bytes[i * kSectorBytes]), kSectorBytes / 4,
                sectors[i]);
  }
  return bytes;
}

Sectors sectors_in(std::span<const std::byte> bytes) {
  Sectors sectors(bytes.size() / kSectorBytes, kRubbish);
  for (std::size_t i = 0; i < sectors.size(); ++i) {
    const std::byte* start = &bytes[i * kSectorBytes];
    if (std::memcmp(start, start + 4, kSectorBytes - 4) == 0) std::memcpy(&sectors[i], start, 4);
  }
  return sectors;
}

std::size_t Promises::fit(const Seen& seen, Loss loss) const {
  std::string misfits;
  for (std::size_t i = 0; i < outcomes.size(); ++i) {
    const std::string misfit = misfit_of(outcomes[i], seen, loss);
    if (misfit.empty()) return i;
    misfits += (i == 0 ? "" : ", or if the command has happened, ") + misfit;
  }
  throw Violation{misfits};
}

void Promises::check_copies(const Seen& seen) const {
  for (const auto& [name, volume] : seen.copies) {
    if (!copies.contains(name)) throw Violation{name + " should not be there"};
  }
  for (const auto& [name, allowed] : copies) {
    const auto found = seen.copies.find(name);
    const auto copy = found != seen.copies.end() ? std::optional{found->second} : std::nullopt;
    if (std::ranges::count(allowed, copy) == 0) {
      throw Violation{name + (copy ? " is not what it should be" : " is gone")};
    }
  }
}

void Promises::learn(std::size_t outcome, const Seen& seen) {
  for (auto& [name, expected] : outcomes[outcome].volumes) {
    const Sectors& sectors = seen.volumes.at(name).sectors;
    for (std::size_t i = 0; i < sectors.size(); ++i) {
      if (sectors[i] != expected.sectors[i]) expected.unflushed.emplace(i, expected.sectors[i]);
    }
    expected.sectors = sectors;
    expected.unfinished.clear();
  }
}

Promises promises_to_keep(const Seen& seen) {
  Promises promises;
  promises.outcomes[0].has_store = seen.has_store;
  for (const auto& [name, volume] : seen.volumes) promises.outcomes[0].volumes[name] = {volume};
  for (const auto& [name, volume] : seen.copies) promises.copies[name] = {volume};
  return promises;
}

}  // namespace lamella::crash
