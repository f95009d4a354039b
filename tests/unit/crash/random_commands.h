#pragma once

#include <string>

#include "unit/crash/file_system.h"
#include "unit/crash/promises.h"

namespace lamella::crash {

// One that makes sense in this state.
std::string random_command(const Promises& promises, Random& random);

}  // namespace lamella::crash
