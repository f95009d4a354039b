// create, fork, snapshot, rollback, resize and rm.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/command_line.h"
#include "cli/labels.h"
#include "cli/output.h"

namespace lamella::cli {
namespace {

constexpr const char* kCapacityOnlyHelp = "Leave an ext4 on the disk at its size";

std::string_view growth_text(const Json& disk) {
  const Json& growth = disk["file_system"];
  if (growth == "grown") return ", and its ext4 grew with it";
  if (growth == "fits") return ", which its ext4 fills already";
  if (growth == "absent") return ", with no whole-disk ext4 to grow";
  if (growth == "attached") return ", but not its file system, as it is attached";
  return "";
}

std::string_view memory_text(const Json& answer) {
  return answer.contains("memory_left_out")
             ? "; that is the checkpoint's disk alone, and 'lamella restore' resumes its memory too"
             : "";
}

const std::optional<std::string>& key_option(Command& command) {
  return command.option("--idempotency-key", "K", "Do it once, however often this is repeated");
}

struct NewDiskOptions {
  explicit NewDiskOptions(Command& command)
      : tenant(command.option("--tenant", "T", "Whose it is, with all that descends from it")),
        local(command.flag("--local", "Publish its snapshots, and its forks', only on push")),
        expire(command.option("--expire", "TIME", "Have it removed after this long")),
        labels(command),
        key(key_option(command)) {}

  const std::optional<std::string>& tenant;
  const bool& local;
  const std::optional<std::string>& expire;
  LabelOption labels;
  const std::optional<std::string>& key;
};

int create(Session& session, const NewDiskOptions& options, const std::vector<std::string>& names,
           const std::optional<std::string>& from, const std::optional<std::string>& size,
           bool capacity_only = false) {
  Json request =
      options.labels.added_to({{"names", names},
                               {"from", from ? Json(*from) : Json()},
                               {"size_bytes", size_field(size)},
                               {"capacity_only", capacity_only},
                               {"tenant", options.tenant ? Json(*options.tenant) : Json()},
                               {"local", options.local}});
  if (options.expire) request["expire_ms"] = duration_field(options.expire);
  for (const Json& disk : session.api.with_key(options.key).post("/v1/create", request)) {
    session.report(
        disk, fmt::format("created {}: {}{}{}", disk["name"].get<std::string>(),
                          size_text(disk["size_bytes"]), growth_text(disk), memory_text(disk)));
  }
  return 0;
}

void add_create(CommandLine& line) {
  Command& command = line.add("create", "Make a disk");
  const auto& name = command.argument("DISK", "The disk's name");
  const auto& from = command.option("--from", "REF", "What it starts as (default: zeros)");
  const auto& size = command.option("--size", "S", "Its size, such as 10G (default: that of REF)");
  const auto& capacity_only = command.flag("--capacity-only", kCapacityOnlyHelp);
  command.on_run([&, options = NewDiskOptions{command}](Session& session) {
    return create(session, options, {name}, from, size, capacity_only);
  });
}

void add_fork(CommandLine& line) {
  Command& command = line.add("fork", "Make any number of disks from one state, all or none");
  const auto& from = command.argument("REF", "What they start as");
  const auto& names = command.arguments("NEW", "The new disks' names");
  command.on_run([&, options = NewDiskOptions{command}](Session& session) {
    return create(session, options, names, from, std::nullopt);
  });
}

int schedule_snapshots(Session& session, const std::vector<std::string>& disks,
                       const std::string& every) {
  for (const std::string& disk : disks) {
    const Json schedule =
        session.api.post("/v1/schedule", {{"disk", disk}, {"every_ms", duration_field(every)}});
    session.report(schedule, schedule["every_ms"].is_null()
                                 ? disk + ": no automatic snapshots"
                                 : fmt::format("{}: a snapshot every {} if it has changed; "
                                               "'lamella schedule' sets which are kept",
                                               disk, every));
  }
  return 0;
}

void add_snapshot(CommandLine& line) {
  Command& command = line.add("snapshot", "Snapshot one disk, or several at one instant");
  const auto& names = command.arguments("DISK", "DISK@NAME, or DISK to name it by the time");
  const auto& wait = command.option("--wait", "store", "Return only once they are in the store");
  const auto& timeout =
      command.option("--timeout", "TIME", "Stop waiting after this; publishing goes on");
  const auto& key = key_option(command);
  const auto& every =
      command.option("--every", "TIME", "From now on, each by itself, as 'schedule' does");
  command.on_run([&, labels = LabelOption{command}](Session& session) {
    if (every) {
      const auto is_named = [](const std::string& name) { return name.find('@') != name.npos; };
      if (wait || timeout || key || !labels.added_to(Json::object()).empty() ||
          std::ranges::any_of(names, is_named))
        fail(ErrorCode::invalid,
             "--every names its snapshots itself, and takes no other option; give only disks");
      return schedule_snapshots(session, names, *every);
    }
    if (wait ? wait != "store" : timeout.has_value()) {
      fail(ErrorCode::invalid, "the store is all that a snapshot can wait for; pass --wait store");
    }
    Json awaited{{"names", Json::array()}, {"timeout_ms", duration_field(timeout)}};
    for (const Json& taken :
         session.api.with_key(key).post("/v1/snapshot", labels.added_to({{"names", names}}))) {
      awaited["names"].push_back(taken["name"]);
      session.report(taken,
                     fmt::format("{}: {} changed, paused {} µs", taken["name"].get<std::string>(),
                                 size_text(taken["changed_bytes"]), taken["pause_us"].dump()));
    }
    std::fflush(stdout);
    if (wait) session.api.post("/v1/await", awaited, ProgressLine{"publishing"}.callback());
    return 0;
  });
}

void add_rollback(CommandLine& line) {
  Command& command = line.add("rollback", "Take a disk back to one of its snapshots");
  const auto& name = command.argument("SNAPSHOT", "DISK@NAME");
  const auto& discard = command.flag("--discard", "Do not save the abandoned state as a snapshot");
  const auto& dry_run = command.flag("--dry-run", kDryRunHelp);
  command.on_run([&](Session& session) {
    if (dry_run) {
      const Json result = session.api.post(
          "/v1/rollback", {{"name", name}, {"discard", discard}, {"dry_run", true}});
      return session.report(result,
                            fmt::format("would roll back to {}, and {}", name,
                                        discard ? "discard " + size_text(result["discarded_bytes"])
                                                : "save the abandoned state"));
    }
    const Json result = session.api.post("/v1/rollback", {{"name", name}, {"discard", discard}});
    std::string text = "rolled back to " + name;
    if (!discard) text += "; the abandoned state is " + result["saved"].get<std::string>();
    return session.report(result, text.append(memory_text(result)));
  });
}

void add_resize(CommandLine& line) {
  Command& command = line.add("resize", "Grow a disk, and its ext4 if it is detached");
  const auto& name = command.argument("DISK", "The disk");
  const auto& size = command.argument("SIZE", "Its new size, such as 20G");
  const auto& capacity_only = command.flag("--capacity-only", kCapacityOnlyHelp);
  command.on_run([&](Session& session) {
    const Json disk = session.api.post(
        "/v1/resize",
        {{"name", name}, {"size_bytes", size_field(size)}, {"capacity_only", capacity_only}});
    return session.report(disk, fmt::format("resized {} to {}{}", name,
                                            size_text(disk["size_bytes"]), growth_text(disk)));
  });
}

void add_rm(CommandLine& line) {
  Command& command = line.add("rm", "Remove names, all or none; what descends from them stays");
  const auto& names = command.arguments("NAME", "Images, disks or snapshots");
  const auto& force = command.flag("-f,--force", "Even if a client is connected");
  const auto& remote = command.flag("--remote", "From the store, and not from this host");
  const auto& dry_run = command.flag("--dry-run", kDryRunHelp);
  command.on_run([&](Session& session) {
    Json request{{"names", names}};
    if (!remote) request["force"] = force;
    if (dry_run) request["dry_run"] = true;
    const Json result = session.api.post(remote ? "/v1/store/remove" : "/v1/remove", request);
    std::string text =
        fmt::format("{} {}", dry_run ? "would remove" : "removed", fmt::join(names, " "));
    for (const Json& path : result.value("detached", Json::array()))
      text += "\nwould detach " + printable(path.get<std::string>());
    return session.report(result, text);
  });
}

}  // namespace

void add_disk_commands(CommandLine& line) {
  add_create(line);
  add_fork(line);
  add_snapshot(line);
  add_rollback(line);
  add_resize(line);
  add_rm(line);
}

}  // namespace lamella::cli
