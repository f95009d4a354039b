#include "store/backends/keys.h"

#include <algorithm>

#include "os/error.h"
#include "os/printable.h"
#include "store/backends/text.h"

namespace lamella::store::backends {

bool is_key(std::string_view text) {
  constexpr std::size_t kLongestPart = 200;
  return std::ranges::all_of(split(text, '/'), [](std::string_view part) {
    return is_word(part, "._-@") && part.front() != '.' && part.size() <= kLongestPart;
  });
}

void check_key(const std::string& key) {
  if (is_key(key)) return;
  fail(ErrorCode::invalid, "'{}' cannot name an object; use letters, digits and . _ - @",
       printable(key));
}

void check_prefix(const std::string& prefix) {
  if (prefix.empty()) return;
  check_key(prefix.ends_with('/') ? prefix.substr(0, prefix.size() - 1) : prefix);
}

void fail_oversized(const std::string& place, std::uint64_t max_bytes) {
  fail(ErrorCode::damaged,
       "{} is damaged: it has over {} bytes; run 'lamella verify --store' to see what is harmed",
       place, max_bytes);
}

}  // namespace lamella::store::backends
