// The log of a process that runs unattended. Each entry is one line, and one write() to standard
// error, so processes can share a file. Nothing here opens a path or reads the environment.
#pragma once
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

namespace lamella::os {

enum class LogLevel : std::uint8_t { debug, info, warning, error };
enum class LogFormat : std::uint8_t { json, text };

// Both throw ErrorCode::invalid.
LogLevel parse_log_level(std::string_view text);
LogFormat parse_log_format(std::string_view text);

struct LogStyle {
  // What is below this is dropped.
  LogLevel level = LogLevel::info;
  LogFormat format = LogFormat::json;
  // Starts each line with its priority, which journald takes off again.
  bool for_journal = false;

  // As one argument for a child, and back. What parse() does not know stays at its default.
  std::string word() const;
  static LogStyle parse(std::string_view word);
};

// Before any other thread runs. `disk` is the subject of every entry that names no other.
void start_log(const LogStyle& style, std::string process, std::string disk = {});
const LogStyle& log_style();

// A message that starts with "'NAME': " is about that disk. Threads: any.
void write_log(LogLevel level, std::string_view message);

// Keeps this process's entries waiting.
[[nodiscard]] std::unique_lock<std::mutex> hold_log();

}  // namespace lamella::os
