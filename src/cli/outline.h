// The commands as they were declared, for what is made from them: man pages and completions.
#pragma once
#include <string>
#include <vector>

namespace lamella::cli {

struct Parameter {
  // Such as "-f" and "--force". An argument has none.
  std::vector<std::string> flags;
  // What stands for its value. Empty if it takes none.
  std::string value;
  std::string help;
  bool is_required = false;
  bool repeats = false;
};

struct Outline {
  // As it is typed: "lamella store set".
  std::string path;
  std::string help;
  std::string footer;
  bool takes_words_after_dashes = false;
  std::vector<Parameter> arguments;
  std::vector<Parameter> options;
  std::vector<Outline> commands;

  std::string name() const { return path.substr(path.rfind(' ') + 1); }
};

}  // namespace lamella::cli
