// Failures inside the guest. Their text reaches the user as one line.
#pragma once
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <string>

namespace lamella::vm::init {

// Passes on the result of a system call, or throws "the guest cannot ACTION OBJECT: cause".
template <typename Result>
Result must(Result result, const char* action, const char* object = "") {
  if (result >= 0) return result;
  const int cause = errno;
  throw std::runtime_error(std::string{"the guest cannot "} + action + object + ": " +
                           std::strerror(cause) +
                           (cause == ENOMEM ? "; give it more with --memory" : ""));
}

}  // namespace lamella::vm::init
