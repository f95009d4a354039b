// store, push, pull and hand-over.
#include <nlohmann/json.hpp>

#include "cli/command_line.h"
#include "cli/environment.h"
#include "cli/output.h"

namespace lamella::cli {
namespace {

constexpr const char* kReplaceInStoreHelp = "Move the name if the store has it for something else";

std::string age_text(std::uint64_t milliseconds) {
  const std::uint64_t seconds = milliseconds / 1000;
  if (seconds < 60) return fmt::format("{} s", seconds);
  if (seconds < 3600) return fmt::format("{} min {} s", seconds / 60, seconds % 60);
  if (seconds < 86400) return fmt::format("{} h {} min", seconds / 3600, seconds / 60 % 60);
  return fmt::format("{} d {} h", seconds / 86400, seconds / 3600 % 24);
}

void add_store_set(CommandLine& line) {
  Command& command = line.add("store set", "Publish this host's snapshots there from now on");
  const auto& location = command.argument("PLACE", "s3://BUCKET[/PREFIX], or a directory");
  const auto& cache_size = command.option(
      "--cache-size", "S",
      "The most to keep here of what is in the store (default: half the file system)");
  const auto& deadline = command.option(
      "--deadline", "TIME", "How long a read waits for the store before it fails (default: 120s)");
  command.on_run([&](Session& session) {
    const bool is_url = location.find("://") != std::string::npos;
    const Json store = session.api.post(
        "/v1/store/set", {{"location", is_url ? location : os::resolved(location).native()},
                          {"environment", own_environment()},
                          {"cache_bytes", size_field(cache_size)},
                          {"deadline_ms", duration_field(deadline)}});
    return session.report(store, fmt::format("the store is {}, which knows this host as {}",
                                             printable(store["location"].get<std::string>()),
                                             store["host"].get<std::string>()));
  });
}

void add_store_unset(CommandLine& line) {
  line.add("store unset", "Fetch all that is only in the store, and stop using it")
      .on_run([](Session& session) {
        const Json left = session.api.post("/v1/store/unset", Json::object(),
                                           ProgressLine{"fetching"}.callback());
        return session.report(
            left, "this host no longer uses " + printable(left["location"].get<std::string>()));
      });
}

void add_store_forget_host(CommandLine& line) {
  Command& command =
      line.add("store forget-host", "Let gc delete what only a dead host has pinned");
  const auto& host = command.argument("HOST", "As 'lamella gc --store --dry-run' lists it");
  const auto& dry_run = command.flag("--dry-run", "Only tell whether the store knows it");
  command.on_run([&](Session& session) {
    return session.report(
        session.api.post("/v1/store/forget-host", {{"host", host}, {"dry_run", dry_run}}),
        (dry_run ? "would forget " : "forgot ") + host);
  });
}

void add_push(CommandLine& line) {
  Command& command = line.add("push", "Publish a state under its name, and wait for that");
  const auto& ref = command.argument("REF", "What to publish");
  const auto& replace = command.flag("--replace", kReplaceInStoreHelp);
  const auto& timeout =
      command.option("--timeout", "TIME", "Stop waiting after this; publishing goes on");
  command.on_run([&](Session& session) {
    const Json request{{"ref", ref}, {"replace", replace}, {"timeout_ms", duration_field(timeout)}};
    const Json pushed =
        session.api.post("/v1/push", request, ProgressLine{"publishing"}.callback());
    return session.report(pushed, "pushed " + ref);
  });
}

void add_pull(CommandLine& line) {
  Command& command = line.add("pull", "Take a name from the store; its data comes as it is read");
  const auto& name = command.argument("NAME", "As 'lamella ls --remote' lists it");
  const auto& full = command.flag("--full", "Fetch all its data now");
  const auto& replace = command.flag("--replace", "Move the name even from something unpublished");
  const auto& take_over = command.flag(
      "--take-over", "Make the disk from its newest snapshot, and stop its old host's publishing");
  command.on_run([&](Session& session) {
    const Json request{
        {"name", name}, {"full", full}, {"replace", replace}, {"take_over", take_over}};
    const Json pulled = session.api.post("/v1/pull", request, ProgressLine{"fetching"}.callback());
    std::string text = fmt::format("pulled {}: {}, with {}", name, size_text(pulled["size_bytes"]),
                                   pulled["absent_bytes"] == 0 ? "all its data"
                                                               : size_text(pulled["absent_bytes"]) +
                                                                     " of data still in the store");
    if (const Json previous = pulled.value("previous_host", Json()); !previous.is_null()) {
      text += fmt::format("\ntook it over from {}, as of {} at {}, which is {} old",
                          printable(previous.get<std::string>()), pulled["from"].get<std::string>(),
                          pulled["created"].get<std::string>(), age_text(pulled["age_ms"]));
    }
    return session.report(pulled, text);
  });
}

void add_hand_over(CommandLine& line) {
  Command& command =
      line.add("hand-over", "Publish a disk, detach it, and leave it to the host that pulls it");
  const auto& disk = command.argument("DISK", "The disk");
  const auto& force = command.flag("-f,--force", "Even if a client is connected");
  const auto& replace = command.flag("--replace", kReplaceInStoreHelp);
  const auto& timeout = command.option("--timeout", "TIME", "Give up after waiting this long");
  command.on_run([&](Session& session) {
    const Json request{{"disk", disk},
                       {"force", force},
                       {"replace", replace},
                       {"timeout_ms", duration_field(timeout)}};
    const Json handed =
        session.api.post("/v1/hand-over", request, ProgressLine{"publishing"}.callback());
    return session.report(
        handed, fmt::format("handed {0} over, with a last change of {1}; run 'lamella pull {0}' on "
                            "the other host",
                            disk, size_text(handed["last_change_bytes"])));
  });
}

}  // namespace

void add_store_commands(CommandLine& line) {
  line.add_group("store", "Choose where snapshots go to outlive this host");
  add_store_set(line);
  add_store_unset(line);
  add_store_forget_host(line);
  add_push(line);
  add_pull(line);
  add_hand_over(line);
}

}  // namespace lamella::cli
