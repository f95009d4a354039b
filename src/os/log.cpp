#include "os/log.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <chrono>
#include <utility>

#include "os/error.h"
#include "os/printable.h"

namespace lamella::os {
namespace {

constexpr std::array<std::string_view, 4> kLevelNames{"debug", "info", "warning", "error"};
constexpr std::array kSyslogPriorities{7, 6, 4, 3};
// Escaped, this stays far below the 48 KiB at which journald would make two lines of one.
constexpr std::size_t kLongestLogMessage = 2048;
constexpr std::size_t kLongestLogSubject = 257;

struct Log {
  LogStyle style;
  std::string process = "lamella";
  std::string disk;
  std::mutex mutex;
};

// Never destroyed, since other threads may log while the process ends.
Log& the_log() {
  static Log& log = *new Log;
  return log;
}

std::string_view level_name(LogLevel level) {
  return kLevelNames.at(static_cast<std::size_t>(level));
}

// gmtime would open the time zone's file.
std::string utc_now() {
  using namespace std::chrono;
  const auto now = floor<milliseconds>(system_clock::now());
  const year_month_day date{floor<days>(now)};
  const hh_mm_ss time{now - floor<days>(now)};
  return fmt::format("{}-{:02}-{:02}T{:02}:{:02}:{:02}.{:03}Z", int{date.year()},
                     unsigned{date.month()}, unsigned{date.day()}, time.hours().count(),
                     time.minutes().count(), time.seconds().count(), time.subseconds().count());
}

// Takes "'NAME': " off the front of the message, if it is there.
std::string_view take_subject(std::string_view& message) {
  const std::size_t end = message.find("': ", 1);
  if (!message.starts_with('\'') || end == 1 || end > kLongestLogSubject + 1) return {};
  const std::string_view name = message.substr(1, end - 1);
  const bool is_name = std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view{"._-@:"}.find(letter) != std::string_view::npos;
  });
  if (!is_name) return {};
  message.remove_prefix(end + 3);
  return name;
}

// printable() leaves no control character, so only two characters remain to be escaped.
std::string json_string(std::string_view printable_text) {
  std::string quoted = "\"";
  for (const char letter : printable_text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += letter;
  }
  return quoted + '"';
}

std::string log_line(const Log& log, LogLevel level, std::string_view message) {
  const std::string_view subject = take_subject(message);
  const std::string disk = printable(subject.empty() ? std::string_view{log.disk} : subject);
  const std::string text = printable(message.substr(0, kLongestLogMessage)) +
                           (message.size() > kLongestLogMessage ? "..." : "");
  if (log.style.format == LogFormat::text) {
    return fmt::format("{} {} {}[{}] {}: {}\n", utc_now(), level_name(level), log.process,
                       ::getpid(), disk.empty() ? "-" : disk, text);
  }
  return fmt::format(
      R"({{"time":"{}","level":"{}","process":"{}","pid":{},"disk":{},"message":{}}})"
      "\n",
      utc_now(), level_name(level), log.process, ::getpid(),
      disk.empty() ? "null" : json_string(disk), json_string(text));
}

}  // namespace

LogLevel parse_log_level(std::string_view text) {
  const auto* found = std::ranges::find(kLevelNames, text == "warn" ? "warning" : text);
  if (found == kLevelNames.end()) {
    fail(ErrorCode::invalid, "'{}' is not a log level; write debug, info, warning or error", text);
  }
  return static_cast<LogLevel>(found - kLevelNames.begin());
}

LogFormat parse_log_format(std::string_view text) {
  if (text == "json") return LogFormat::json;
  if (text == "text") return LogFormat::text;
  fail(ErrorCode::invalid, "'{}' is not a log format; write json or text", text);
}

std::string LogStyle::word() const {
  return fmt::format("{},{}{}", level_name(level), format == LogFormat::text ? "text" : "json",
                     for_journal ? ",journal" : "");
}

LogStyle LogStyle::parse(std::string_view word) {
  LogStyle style;
  const auto* found = std::ranges::find(kLevelNames, word.substr(0, word.find(',')));
  if (found != kLevelNames.end()) style.level = static_cast<LogLevel>(found - kLevelNames.begin());
  if (word.find(",text") != std::string_view::npos) style.format = LogFormat::text;
  style.for_journal = word.find(",journal") != std::string_view::npos;
  return style;
}

void start_log(const LogStyle& style, std::string process, std::string disk) {
  Log& log = the_log();
  log.style = style;
  log.process = std::move(process);
  log.disk = std::move(disk);
}

const LogStyle& log_style() { return the_log().style; }

void write_log(LogLevel level, std::string_view message) {
  const Log& log = the_log();
  if (level < log.style.level) return;
  std::string line = log_line(log, level, message);
  if (log.style.for_journal) {
    line.insert(0, fmt::format("<{}>", kSyslogPriorities.at(static_cast<std::size_t>(level))));
  }
  const auto turn = hold_log();
  // A log that takes no more, as on a full disk, is no reason to stop serving.
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(STDERR_FILENO, rest.data(), rest.size()));
    if (written <= 0) return;
    rest.remove_prefix(static_cast<std::size_t>(written));
  }
}

std::unique_lock<std::mutex> hold_log() { return std::unique_lock{the_log().mutex}; }

}  // namespace lamella::os
