#include "settings.h"

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <map>
#include <string_view>

#include "os/error.h"

namespace lamella::bench {
namespace {

// Each take() removes its setting, so what remains is unknown.
class Given {
 public:
  explicit Given(std::span<char*> arguments) {
    for (const std::string_view argument : arguments) {
      const std::size_t equals = argument.find('=');
      if (equals == std::string_view::npos) refuse(argument);
      values_[argument.substr(0, equals)] = argument.substr(equals + 1);
    }
  }

  void take(std::string_view name, std::string& text) {
    if (const auto found = values_.extract(name)) text = found.mapped();
  }

  template <typename Number>
  void take(std::string_view name, Number& number) {
    const auto found = values_.extract(name);
    if (!found) return;
    const std::string_view text = found.mapped();
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
    if (error != std::errc{} || end != text.end()) refuse(name);
  }

  template <typename Enum>
  void take(std::string_view name, Enum& choice, std::initializer_list<std::string_view> words) {
    const auto found = values_.extract(name);
    if (!found) return;
    const auto* word = std::ranges::find(words, found.mapped());
    if (word == words.end()) refuse(name);
    choice = static_cast<Enum>(word - words.begin());
  }

  void expect_no_more() const {
    if (!values_.empty()) refuse(values_.begin()->first);
  }

 private:
  [[noreturn]] static void refuse(std::string_view name) {
    fail(ErrorCode::invalid, "bad setting '{}'; see bench/load/settings.h", name);
  }

  std::map<std::string_view, std::string_view> values_;
};

}  // namespace

Settings parse_settings(std::span<char*> arguments) {
  Given given{arguments};
  Settings settings;
  given.take("socket", settings.socket);
  given.take("work", settings.work, {"read", "write", "mixed", "idle", "spin"});
  given.take("order", settings.order, {"random", "sequential", "shuffled"});
  given.take("block", settings.block);
  given.take("depth", settings.depth);
  given.take("offset", settings.offset);
  given.take("span", settings.span);
  given.take("seed", settings.seed);
  given.take("flush_every", settings.flush_every);
  given.take("requests", settings.requests);
  given.take("seconds", settings.seconds);
  given.take("warm_up", settings.warm_up);
  given.take("delay", settings.delay);
  given.expect_no_more();
  if (settings.work != Work::spin && settings.socket.empty()) {
    fail(ErrorCode::invalid, "no back end is named; give socket=PATH");
  }
  if ((settings.work == Work::idle || settings.work == Work::spin) && settings.requests > 0) {
    fail(ErrorCode::invalid, "this work makes no requests; give seconds instead");
  }
  return settings;
}

}  // namespace lamella::bench
