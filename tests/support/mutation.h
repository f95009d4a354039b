#pragma once
#include <array>
#include <cstdint>
#include <random>

namespace lamella::test {

// The choices of a fuzzer that knows its format's fields.
class Mutator {
 public:
  explicit Mutator(std::uint64_t seed) : random_(seed) {}

  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  bool one_in(std::uint64_t count) { return below(count) == 0; }
  template <typename Range>
  auto& pick(Range& range) {
    return range[below(std::size(range))];
  }

  // Near the old value, near a limit that matters to the field, or at an edge of its type.
  template <typename Field>
  void mutate(Field& field, std::uint64_t limit = 0) {
    const std::uint64_t old = field;
    const std::uint64_t power = std::uint64_t{1} << below(8 * sizeof field);
    const std::uint64_t nudge = below(5) - 2;
    const std::array candidates{
        old + nudge,   old ^ power,     limit + nudge, limit - below(600),
        power + nudge, 0 - below(5000), below(40),     std::uint64_t{random_()}};
    field = static_cast<Field>(pick(candidates));
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace lamella::test
