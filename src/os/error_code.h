#pragma once
#include "os/error.h"

namespace lamella {

// What is not our own Error counts as failed.
inline ErrorCode code_of(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  return known != nullptr ? known->code() : ErrorCode::failed;
}

}  // namespace lamella
