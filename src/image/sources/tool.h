#pragma once
#include <string>
#include <vector>

namespace lamella::image {

struct ToolOutcome {
  int status = 0;
  std::string output;
  std::string errors;
};

// Runs another program to its end. `files` become its descriptors 3 and up. Throws Error if it
// cannot be started.
ToolOutcome run_tool(std::vector<std::string> arguments, std::string_view input,
                     const std::vector<int>& files);

}  // namespace lamella::image
