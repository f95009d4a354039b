#include "host/directory_mount.h"

#include <spdlog/spdlog.h>

#include <csignal>

#include "os/blamed_error.h"
#include "os/helper_program.h"
#include "os/mount_table.h"

namespace lamella::host {
namespace {

using namespace std::chrono_literals;

// From an unmount until the file is closed. fuse2fs only then writes out what it has cached.
constexpr auto kLoopClosingTime = 2s;
constexpr auto kFuse2fsClosingTime = 30s;
constexpr auto kSilenceOfAHungWorker = 10s;
// e2fsck's statuses up to this one mean that it succeeded.
constexpr int kRepaired = 3;

enum class Driver : std::uint8_t { none, kernel, fuse2fs };

Driver driver_of(const Attachment& attachment) {
  const auto mount = attachment.mount ? os::mount_at(attachment.mount->directory) : std::nullopt;
  if (!mount) return Driver::none;
  // The file's name is random, so it tells our mount from any other.
  const std::string file = os::Path{attachment.path}.filename();
  if (mount->source == file) return Driver::fuse2fs;
  if (!mount->source.starts_with("/dev/loop")) return Driver::none;
  const auto backing = os::read_file(
      fmt::format("/sys/block/{}/loop/backing_file", os::Path{mount->source}.filename().native()));
  return backing.find(file) != std::string::npos ? Driver::kernel : Driver::none;
}

// The supervisor cannot replace a worker while we hold its name, so we stand in for it.
os::HelperResult run_beside(Workers& workers, const Attachment& attachment,
                            std::vector<std::string> arguments) {
  auto answered = std::chrono::steady_clock::now();
  const auto tend = [&] {
    // A worker that hangs would keep the name locked, even against --force.
    const auto now = std::chrono::steady_clock::now();
    if (now - answered > 1s && workers.ask_status(attachment)) answered = now;
    if (now - answered > kSilenceOfAHungWorker) {
      if (const auto process = workers.state_of(attachment)->process) process->signal(SIGKILL);
      answered = now;
    }
    try {
      workers.ensure_running(attachment);
    } catch (const Error&) {
      workers.hang_up(attachment);  // Or not even a signal would end the program's wait.
      throw;
    }
  };
  return os::run_helper(
      {.arguments = std::move(arguments), .directory = os::Path{attachment.path}.parent_path()},
      tend);
}

std::vector<std::string> unmount_command(const Attachment& attachment, bool lazy) {
  std::vector<std::string> command{"fusermount3", lazy ? "-uz" : "-u"};
  if (::geteuid() == 0) command = {"umount", lazy ? "-cl" : "-c"};
  command.push_back(attachment.mount->directory);
  return command;
}

bool lets_go_within(Workers& workers, const Attachment& attachment, std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (workers.connect(attachment).second.clients > 0) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

}  // namespace

bool mounts_in_kernel() { return ::geteuid() == 0 && ::access("/dev/loop-control", W_OK) == 0; }

bool is_mounted(const Attachment& attachment) { return driver_of(attachment) != Driver::none; }

bool is_inherited_mount(const Root& root, const Attachment& attachment) {
  std::error_code missing;
  return attachment.mount && !std::filesystem::equivalent(os::Path{attachment.path}.parent_path(),
                                                          root.path() / "run", missing);
}

void repair(Workers& workers, const Attachment& attachment, Repair extent) {
  const auto result = run_beside(
      workers, attachment,
      {"e2fsck", "-p", extent == Repair::journal ? "-Ejournal_only" : "-f", attachment.path});
  if (result.status > kRepaired) {
    fail_on_input(ErrorCode::damaged,
                  "cannot recover the ext4 of '{}' ({}); repair a fork with e2fsck",
                  attachment.mount->ref, result.said);
  }
}

void mount_directory(Workers& workers, const Attachment& attachment) {
  const catalog::Mount& mount = *attachment.mount;
  if (mount.made_directory) std::filesystem::create_directory(mount.directory);
  const std::string mode = attachment.snapshot || attachment.throwaway ? "ro" : "rw";
  // A guest must not give the host set-id programs or devices, nor have it panic on an error.
  const std::vector<std::string> kernel{
      "mount",         "-t",           "ext4", "-o", mode + ",loop,nosuid,nodev,errors=remount-ro",
      attachment.path, mount.directory};
  // With fakeroot the user may use every file, whoever owns it. fuse2fs puts the file's name in an
  // option, where a comma in the root's path would do harm.
  const std::vector<std::string> fuse2fs{"fuse2fs", os::Path{attachment.path}.filename(),
                                         mount.directory, "-o",
                                         mode == "ro" ? "ro,fakeroot" : "fakeroot"};
  // Until the first stat the kernel takes a FUSE mount for root's, and in a user namespace that has
  // no root it then lets nobody write there.
  const auto reveal_owner = [&](const std::string& path) {
    if (!mounts_in_kernel()) run_beside(workers, attachment, {"stat", path});
  };
  reveal_owner(attachment.path);
  const auto result = run_beside(workers, attachment, mounts_in_kernel() ? kernel : fuse2fs);
  if (!is_mounted(attachment)) {
    fail(ErrorCode::failed,
         "cannot mount '{}' ({}); check it with e2fsck on 'lamella attach --file'", mount.ref,
         result.said);
  }
  reveal_owner(mount.directory);
}

void sync_directory_mount(Workers& workers, const Attachment& attachment) {
  const Driver driver = driver_of(attachment);
  if (driver == Driver::none || attachment.snapshot || attachment.throwaway) return;
  const std::string& directory = attachment.mount->directory;
  std::vector<std::string> command{"sync", "-f", directory};
  if (driver == Driver::fuse2fs) {
    // It never hears of a syncfs, but writes out everything for an fsync of any file that is open
    // for writing. This does that to the first file that allows it, and changes nothing in it.
    command = {"find",        directory, "-xdev", "-type",   "f",
               "-exec",       "dd",      "of={}", "count=0", "conv=notrunc,nocreat,fsync",
               "status=none", ";",       "-quit"};
  }
  const auto result = run_beside(workers, attachment, std::move(command));
  if (result.status != 0) spdlog::warn("'{}': {}", attachment.name, result.said);
}

void unmount_directory(Workers& workers, const Attachment& attachment, bool force) {
  const catalog::Mount& mount = *attachment.mount;
  // A worker that hangs would hang the unmount. Its replacement carries on where it stood.
  const auto process = workers.state_of(attachment)->process;
  if (force && process && !workers.ask_status(attachment)) process->signal(SIGKILL);

  const Driver driver = driver_of(attachment);
  if (driver != Driver::none) {
    // An unmount writes nothing out if the file system is also mounted elsewhere.
    sync_directory_mount(workers, attachment);
    const auto result = run_beside(workers, attachment, unmount_command(attachment, false));
    if (result.status != 0 && !force) {
      fail(ErrorCode::busy, "cannot unmount {} ({}); end what uses it, or pass --force",
           mount.directory, result.said);
    }
    if (result.status != 0) {
      run_beside(workers, attachment, unmount_command(attachment, true));
      return;
    }
  }
  const auto patience = driver == Driver::fuse2fs ? kFuse2fsClosingTime : kLoopClosingTime;
  if (!lets_go_within(workers, attachment, patience) && !force) {
    fail(ErrorCode::busy,
         "'{0}' has left {1}, but a container or a bind mount still uses it; end that and run "
         "'lamella umount {1}' again, or pass --force",
         mount.ref, mount.directory);
  }
}

void clear_directory(const Attachment& attachment) noexcept try {
  if (!attachment.mount) return;
  if (is_mounted(attachment)) os::run_helper({.arguments = unmount_command(attachment, true)});
  if (attachment.mount->made_directory) ::rmdir(attachment.mount->directory.c_str());
} catch (const Error& error) {
  spdlog::warn("{}", error.what());
}

}  // namespace lamella::host
