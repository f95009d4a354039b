// run and doctor.
#include <charconv>
#include <nlohmann/json.hpp>

#include "catalog/names.h"
#include "cli/command_line.h"
#include "cli/output.h"
#include "os/on_exit.h"
#include "os/size_text.h"
#include "vm/host_checks.h"
#include "vm/run.h"

namespace lamella::cli {
namespace {

// Just below the statuses that a shell gives a meaning, as with env and timeout.
constexpr int kRunFailed = 125;

unsigned parse_cpus(const std::string& text) {
  unsigned count = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, count);
  if (parsed.ec != std::errc{} || parsed.ptr != end) {
    fail(ErrorCode::invalid, "'{}' is not a number of CPUs; give a whole number, such as 2", text);
  }
  return count;
}

bool parse_network(const std::string& text) {
  if (text != "user" && text != "none") {
    fail(ErrorCode::invalid, "'{}' is not a network; choose user or none", text);
  }
  return text == "user";
}

void detach(const Session& session, const os::Path& socket) {
  try {
    session.api.post("/v1/detach", {{"path", socket}, {"force", true}});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;  // Somebody else has detached it.
  }
}

// Fills in what the user left open from the config of the image that `ref` descends from.
void apply_image_config(const Session& session, const std::string& ref, vm::RunOptions& options) {
  using Texts = std::vector<std::string>;
  catalog::Ref::parse(ref);  // A valid one needs no escaping.
  const Json config = session.api.get("/v1/refs/" + ref)["config"];
  const auto setting = [&]<typename Value>(const char* key, const Value& otherwise) {
    return config.contains(key) && !config[key].is_null() ? config[key].get<Value>() : otherwise;
  };
  if (options.command.empty()) {
    options.command = setting("Entrypoint", Texts{});
    for (const std::string& word : setting("Cmd", Texts{})) options.command.push_back(word);
  }
  if (options.user.empty()) options.user = setting("User", std::string{});
  if (options.directory.empty()) options.directory = setting("WorkingDir", std::string{});
  // A bare name would pass on the host's value, which is for the user alone to ask.
  Texts variables = setting("Env", Texts{});
  std::erase_if(variables, [](const std::string& one) {
    return one.starts_with('=') || one.find('=') == std::string::npos;
  });
  options.variables.insert(options.variables.begin(), variables.begin(), variables.end());
}

int run_guest(const Session& session, const std::string& ref, vm::RunOptions options) {
  const auto notice = [&session](const std::string& text) {
    const std::string line =
        session.json ? Json{{"notice", text}}.dump(-1, ' ', false, Json::error_handler_t::replace)
                     : "lamella: " + printable(text);
    fmt::print(stderr, "{}\n", line);
  };
  vm::check_options(options);
  apply_image_config(session, ref, options);
  // The lease ends the attachment, and so removes the socket and any fork, if we are killed.
  const os::Path socket = session.root.path() / ("guest-" + os::random_hex(12) + ".sock");
  session.api.post("/v1/attach", {{"ref", ref},
                                  {"transport", "vhost-user"},
                                  {"path", socket},
                                  {"leased", true},
                                  {"throwaway", true}});
  OnExit detach_after_failure{[&] {
    try {
      detach(session, socket);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is told.
    }
  }};
  const int status = vm::run_guest(options, socket, notice);
  detach_after_failure.dismiss();
  detach(session, socket);
  return status;
}

void add_run(CommandLine& line) {
  Command& command = line.add("run", "Boot a guest on a disk and run a command in it");
  const auto& ref = command.argument("REF", "A disk, or an image or snapshot to use a fork of");
  const auto& memory = command.option("--memory", "S", "The guest's memory (default: 1G)");
  const auto& cpus = command.option("--cpus", "N", "The guest's CPUs (default: 1)");
  const auto& variables = command.repeated_option(
      "--env", "NAME[=VALUE]", "Set a variable, or pass on the host's value; may be repeated");
  const auto& user = command.option("--user", "USER[:GROUP]",
                                    "Who runs the command (default: the image's, or root)");
  const auto& directory =
      command.option("--workdir", "DIR", "Where the command starts (default: the image's, or /)");
  const auto& network = command.option("--net", "user|none", "The network (default: user)");
  const auto& kernel =
      command.option("--kernel", "PATH", "The kernel to boot (default: Debian's cloud kernel)");
  const auto& words = command.words_after_dashes(
      "the command and its arguments (default: the image's, or a shell)");
  command.fails_with(kRunFailed);
  command.on_run([&](Session& session) {
    vm::RunOptions options{.command = words,
                           .variables = variables,
                           .user = user.value_or(""),
                           .directory = directory.value_or(""),
                           .kernel = kernel};
    if (memory) options.memory_bytes = parse_size(*memory);
    if (cpus) options.cpus = parse_cpus(*cpus);
    if (network) options.network = parse_network(*network);
    return run_guest(session, ref, options);
  });
}

void add_doctor(CommandLine& line) {
  Command& command = line.add("doctor", "Say what this host lacks, and how to get it");
  command.on_run([](Session& session) {
    session.root.check_format();
    bool healthy = true;
    Json checks = Json::array();
    std::vector<Row> rows;
    for (const vm::HostCheck& one : vm::check_host(session.root.path())) {
      healthy = healthy && (one.ok || one.optional);
      checks.push_back({{"name", one.name},
                        {"ok", one.ok},
                        {"optional", one.optional},
                        {"detail", one.detail},
                        {"remedy", one.remedy.empty() ? Json() : Json(one.remedy)}});
      const char* problem = one.optional ? "note" : "FAILED";
      rows.push_back({one.ok ? "ok" : problem, one.name,
                      printable(one.detail + (one.remedy.empty() ? "" : "; " + one.remedy))});
    }
    session.report({{"ok", healthy}, {"checks", checks}}, table(rows));
    return healthy ? 0 : 1;
  });
}

}  // namespace

void add_guest_commands(CommandLine& line) {
  add_run(line);
  add_doctor(line);
}

}  // namespace lamella::cli
