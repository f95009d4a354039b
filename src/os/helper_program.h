#pragma once
#include <functional>
#include <string>

#include "os/process.h"

namespace lamella::os {

struct HelperResult {
  int status = 0;
  // The start of what it printed on either stream, as one line that can stand in a message.
  std::string said;
};

// Runs a program to its end, in the C locale. `command.descriptors` become its 3, 4 and so on.
// `meanwhile` is called every few milliseconds; if it throws, the program is killed. Throws Error
// if it cannot start.
HelperResult run_helper(Command command, const std::function<void()>& meanwhile = {});

}  // namespace lamella::os
