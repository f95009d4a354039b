#include "os/duration_text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "os/error.h"
#include "os/printable.h"

namespace lamella {

std::chrono::milliseconds parse_duration(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 8> kUnits{{{"", 1e3},
                                                                       {"ms", 1},
                                                                       {"s", 1e3},
                                                                       {"sec", 1e3},
                                                                       {"m", 60e3},
                                                                       {"min", 60e3},
                                                                       {"h", 3600e3},
                                                                       {"d", 86400e3}}};
  constexpr double kTenYears = 3653 * 86400e3;

  double number = -1;
  std::string unit{std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed).ptr,
                   text.end()};
  std::erase(unit, ' ');
  std::ranges::transform(unit, unit.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  for (const auto& [name, milliseconds] : kUnits) {
    if (unit == name && number >= 0 && number * milliseconds <= kTenYears) {
      return std::chrono::milliseconds{static_cast<std::int64_t>(std::ceil(number * milliseconds))};
    }
  }
  fail(ErrorCode::invalid, "'{}' is not a length of time; write it as 90, 30s, 500ms, 5m or 2h",
       printable(text));
}

}  // namespace lamella
