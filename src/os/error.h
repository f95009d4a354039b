#pragma once
#include <fmt/core.h>

#include <cerrno>
#include <cstdint>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace lamella {

// What a caller can tell apart. The API reports these by name.
enum class ErrorCode : std::uint8_t {
  invalid,      // The request can never work as written.
  not_found,    // It names something that does not exist.
  exists,       // The name or path is taken.
  busy,         // It would work once something else lets go.
  unsupported,  // This host or this build cannot do it.
  damaged,      // Stored data failed a check.
  cancelled,    // The caller went away.
  failed,       // The operating system or another program said no.
};

std::string_view name_of(ErrorCode code);
ErrorCode error_code_named(std::string_view name);

// A failed control operation. The message is one line for a person: the cause, then "; " and the
// next step.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, int system_error = 0)
      : std::runtime_error(message), code_(code), system_error_(system_error) {}

  ErrorCode code() const noexcept { return code_; }
  int system_error() const noexcept { return system_error_; }

 private:
  ErrorCode code_;
  int system_error_;
};

// "ACTION: what errno means", with a next step where the errno suggests one.
Error system_failure(int cause, std::string_view action);

template <typename... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> text, Args&&... args) {
  throw Error(code, fmt::format(text, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void fail_errno(fmt::format_string<Args...> action, Args&&... args) {
  const int cause = errno;  // Building the message may overwrite errno.
  throw system_failure(cause, fmt::format(action, std::forward<Args>(args)...));
}

// For calls that return an errno, or 0.
inline void check(int cause, std::string_view action) {
  if (cause != 0) throw system_failure(cause, action);
}

[[noreturn]] void abort_at(const std::source_location& where) noexcept;

// An assertion about our own logic, kept in release builds. Never for input.
inline void ensure(bool holds,
                   const std::source_location& where = std::source_location::current()) noexcept {
  if (!holds) [[unlikely]] {
    abort_at(where);
  }
}

}  // namespace lamella
