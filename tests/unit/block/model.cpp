#include "model.h"

#include <fmt/core.h>

#include <algorithm>

namespace lamella::test {

Model::Model(const Values& values) : finished_(values.size()), flushed_(values.size()) {
  for (const auto value : values) history_.push_back({{value}});
}

void Model::begin_change(std::size_t first, const Values& values) {
  ++clock_;
  for (const auto value : values) history_[first++].push_back({value, clock_, kNever});
}

void Model::finish_change(std::size_t first, std::size_t count) {
  ++clock_;
  for (std::size_t sector = first; sector < first + count; ++sector) {
    history_[sector].back().finished = clock_;
    finished_[sector] = newest(sector);
  }
}

void Model::note_flushed(const Marks& marks) {
  for (std::size_t i = 0; i < marks.size(); ++i) flushed_[i] = std::max(flushed_[i], marks[i]);
}

Values Model::current() const {
  Values values;
  for (const auto& versions : history_) values.push_back(versions.back().value);
  return values;
}

std::optional<std::size_t> Model::find(std::size_t sector, std::size_t oldest,
                                       std::uint32_t value) const {
  for (std::size_t place = oldest; place <= newest(sector); ++place) {
    if (history_[sector][place].value == value) return place;
  }
  return std::nullopt;
}

std::optional<std::string> Model::check(const Marks& oldest, std::size_t first,
                                        const Values& seen) const {
  for (std::size_t sector = first; sector < first + seen.size(); ++sector) {
    if (!find(sector, oldest[sector], seen[sector - first])) {
      return fmt::format("sector {} holds {}, not {} or a later value", sector,
                         seen[sector - first], history_[sector][oldest[sector]].value);
    }
  }
  return std::nullopt;
}

std::optional<std::string> Model::check_one_instant(const Marks& oldest, const Values& seen) const {
  if (auto complaint = check(oldest, 0, seen)) return complaint;
  std::uint64_t instant = 0;
  for (std::size_t sector = 0; sector < seen.size(); ++sector) {
    const std::size_t place = find(sector, oldest[sector], seen[sector]).value_or(0);
    instant = std::max(instant, history_[sector][place].began);
  }
  Marks due = oldest;
  for (std::size_t sector = 0; sector < seen.size(); ++sector) {
    for (std::size_t place = due[sector]; place <= newest(sector); ++place) {
      if (history_[sector][place].finished < instant) due[sector] = place;
    }
  }
  return check(due, 0, seen);
}

void Model::resume_with(const Values& seen) {
  begin_change(0, seen);
  finish_change(0, seen.size());
}

}  // namespace lamella::test
