// daemon and shutdown.
#include <nlohmann/json.hpp>

#include "api/daemon.h"
#include "api/server.h"
#include "cli/command_line.h"
#include "os/process.h"

namespace lamella::cli {
namespace {

// The command that started us shows any error, since our own output goes to the log.
int serve_on_demand(const host::Root& root) {
  os::Fd report{api::Client::kReportDescriptor};
  const auto tell = [&report](const std::string& text) {
    // If that command was interrupted, nobody listens, and that is fine.
    [[maybe_unused]] const auto sent = ::write(report.get(), text.data(), text.size());
    report = {};
  };
  try {
    api::run_daemon(root, [&] { tell("true"); });
  } catch (const std::exception& error) {
    if (!report) throw;
    tell(api::error_text(error));
    return 1;
  }
  return 0;
}

void add_daemon(CommandLine& line) {
  Command& command = line.add("daemon", "Run the daemon in the foreground");
  const auto& on_demand = command.flag("--on-demand", "");
  command.on_run([&](Session& session) {
    if (on_demand) return serve_on_demand(session.root);
    api::run_daemon(session.root, [&] {
      if (session.json) session.report({{"pid", ::getpid()}}, "");
      std::fflush(stdout);
    });
    return 0;
  });
}

void add_shutdown(CommandLine& line) {
  Command& command = line.add("shutdown", "Stop the daemon; attached disks go on serving");
  const auto& force = command.flag("-f,--force", "Also stop guests and detach every disk");
  command.on_run([&](Session& session) {
    // Workers outlive their daemon, and it takes one to detach them.
    if (!session.api.daemon_is_running() && !(force && session.root.may_have_workers())) {
      return session.report({{"pid", nullptr}, {"still_attached", nullptr}},
                            "no daemon is running");
    }
    const Json result = session.api.post("/v1/shutdown", {{"force", force}});
    if (const auto daemon = os::Process::find(result["pid"])) daemon->wait();
    std::string text = "the daemon has stopped";
    if (result["still_attached"] != 0) {
      text += fmt::format("; still attached: {} ('lamella shutdown --force' detaches them)",
                          result["still_attached"].dump());
    }
    return session.report(result, text);
  });
}

}  // namespace

void add_daemon_commands(CommandLine& line) {
  add_daemon(line);
  add_shutdown(line);
}

}  // namespace lamella::cli
