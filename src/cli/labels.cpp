#include "cli/labels.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "os/printable.h"

namespace lamella::cli {
namespace {

Json labels_from(const std::vector<std::string>& words) {
  Json labels = Json::object();
  for (const std::string& word : words) {
    const std::size_t equals = word.find('=');
    if (equals == std::string::npos) {
      fail(ErrorCode::invalid, "'{}' is not a label; write KEY=VALUE", word);
    }
    labels[word.substr(0, equals)] = word.substr(equals + 1);
  }
  return labels;
}

}  // namespace

Json LabelOption::added_to(Json request) const {
  if (!given_.empty()) request["labels"] = labels_from(given_);
  return request;
}

std::string labels_text(const Json& labels) {
  std::vector<std::string> pairs;
  for (const auto& label : labels.items()) {
    pairs.push_back(label.key() + '=' + label.value().get<std::string>());
  }
  return fmt::format("{}", fmt::join(pairs, ", "));
}

void add_label_commands(CommandLine& line) {
  Command& command = line.add("label", "Set, remove or show the labels of a name");
  const auto& ref = command.argument("REF", "An image, a disk or a snapshot");
  const auto& to_set = command.optional_arguments("LABEL", "KEY=VALUE");
  const auto& to_remove = command.repeated_option("--remove", "KEY", "A label to remove");
  command.on_run([&](Session& session) {
    const Json result = session.api.post(
        "/v1/label", {{"ref", ref}, {"set", labels_from(to_set)}, {"remove", to_remove}});
    const Json& labels = result["labels"];
    return session.report(
        result, ref + ": " + (labels.empty() ? "no labels" : printable(labels_text(labels))));
  });
}

}  // namespace lamella::cli
