#pragma once
#include <string>
#include <vector>

#include "cli/command_line.h"

namespace lamella::cli {

// The --label of a command that makes names.
class LabelOption {
 public:
  explicit LabelOption(Command& command)
      : given_(command.repeated_option("--label", "KEY=VALUE", "A label for what it makes")) {}

  // Adds nothing if none was given, so that an older daemon still takes the request.
  Json added_to(Json request) const;

 private:
  const std::vector<std::string>& given_;
};

// KEY=VALUE, with commas between.
std::string labels_text(const Json& labels);

}  // namespace lamella::cli
