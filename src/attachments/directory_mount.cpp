#include "attachments/directory_mount.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "attachments/mount_point.h"
#include "catalog/records.h"
#include "image/mounting/protocol.h"
#include "os/blamed_error.h"
#include "os/fuse_mount.h"
#include "os/helper_program.h"
#include "os/mount_table.h"
#include "os/on_exit.h"
#include "os/socket.h"

namespace lamella::attachments {
namespace {

using namespace std::chrono_literals;
using image::mounting::MountCommand;

// From an unmount until the file is closed.
constexpr auto kUnmountingTime = 2s;
// A guest's file system can send fuse2fs into a loop.
constexpr auto kFuse2fsTimeout = 60s;
constexpr auto kSilenceOfAHungWorker = 10s;
// e2fsck's statuses up to this one mean that it succeeded.
constexpr int kRepaired = 3;

bool is_writable_mount(const Attachment& attachment) {
  return attachment.mount && !attachment.snapshot && !attachment.throwaway;
}

// Returns what to call while waiting for a program that uses the file. It throws once there is no
// hope that a worker will answer that program.
std::function<void()> hang_detector(Workers& workers, const Attachment& attachment) {
  return [&workers, &attachment, answered = std::chrono::steady_clock::now(),
          earlier_failures = workers.state_of(attachment).value().failures]() mutable {
    const Workers::State state = workers.state_of(attachment).value();
    if (!state.process && state.failures != earlier_failures && !state.error.empty()) {
      workers.hang_up(attachment);  // Or not even a signal would end the program's wait.
      fail(ErrorCode::failed, "'{}' has no worker ({}); see 'lamella status'", attachment.name,
           state.error);
    }
    // A worker that hangs would keep the name locked, even against --force.
    const auto now = std::chrono::steady_clock::now();
    if (now - answered > 1s && workers.ask_status(attachment)) answered = now;
    if (now - answered > kSilenceOfAHungWorker) {
      if (state.process) state.process->signal(SIGKILL);
      answered = now;
    }
  };
}

os::HelperResult run_beside(Workers& workers, const Attachment& attachment,
                            std::vector<std::string> arguments, std::vector<int> descriptors = {}) {
  return os::run_helper({.arguments = std::move(arguments),
                         .descriptors = std::move(descriptors),
                         .directory = workers.root().path() / "run"},
                        hang_detector(workers, attachment));
}

std::string mount_program() { return os::companion_program(image::mounting::kMountProgram); }

// Until the first stat the kernel takes a FUSE mount for root's, and in a user namespace that has
// no root it then lets nobody write there.
void reveal_owner(Workers& workers, const Attachment& attachment, const std::string& path) {
  if (::geteuid() != 0) run_beside(workers, attachment, {"stat", path});
}

[[noreturn]] void fail_to_mount(const Attachment& attachment, const std::string& cause) {
  fail(ErrorCode::failed, "cannot mount '{}' ({}); check it with e2fsck on 'lamella attach --file'",
       attachment.mount->ref, cause);
}

// Newer versions of fuse2fs refuse these features of a sound file system.
bool names_missing_feature(const std::string& said) {
  return std::ranges::any_of(
      std::array{"quotas", "verity", "encryption", "casefolding"}, [&](const char* feature) {
        return said.find(fmt::format("{} not supported", feature)) != std::string::npos;
      });
}

struct Synced {
  // Whether the file system was there to be asked.
  bool reached = false;
  std::optional<std::string> failure;
  os::Fd hold;
};

Synced sync_fuse2fs(Workers& workers, const Attachment& attachment, MountCommand command) {
  os::Fd relay = tell_relay(workers.root(), attachment, command);
  if (!relay) return {};
  const auto check_worker = hang_detector(workers, attachment);
  const auto deadline = std::chrono::steady_clock::now() + kFuse2fsTimeout;
  for (pollfd answer{.fd = relay.get(), .events = POLLIN}; ::poll(&answer, 1, 10) <= 0;
       check_worker()) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    const pid_t group = os::peer_of(relay.get()).pid;
    if (command == MountCommand::end && group > 1) ::kill(-group, SIGKILL);
    return {true, "fuse2fs does not answer"};
  }
  int cause = 0;
  if (::read(relay.get(), &cause, sizeof cause) != sizeof cause) return {};  // It has just ended.
  if (cause == 0) return {true, std::nullopt, std::move(relay)};
  if (cause == EROFS) return {true, "fuse2fs has met an error and stopped writing"};
  return {true, fmt::format("fuse2fs could not write: {}", std::strerror(cause))};
}

// Neither way depends on the directory, which may have been moved, covered or unmounted while the
// file system lives on elsewhere.
Synced sync_file_system(Workers& workers, const Attachment& attachment, MountCommand command) {
  Synced synced = sync_fuse2fs(workers, attachment, command);
  if (synced.reached || !is_writable_mount(attachment)) return synced;
  const auto device = os::loop_device_of(file_name_of(attachment));
  if (!device) return {};
  const auto result =
      run_beside(workers, attachment, {mount_program(), "sync", *device, file_name_of(attachment)});
  return {true, result.status != 0 ? std::optional{result.said} : std::nullopt};
}

// For a file system that cannot be reached. If it ended in order, it left its mark on the disk.
std::optional<std::string> failure_of_unreached(Workers& workers, const Attachment& attachment) {
  if (!is_writable_mount(attachment)) return std::nullopt;
  const os::Path socket = relay_socket(workers.root(), attachment);
  if (::access(socket.c_str(), F_OK) != 0 && workers.connect(attachment).status.clients == 0) {
    return std::nullopt;
  }
  const auto result =
      run_beside(workers, attachment, {mount_program(), "is-clean", file_name_of(attachment)});
  if (result.status != 0) return result.said;
  ::unlink(socket.c_str());
  return std::nullopt;
}

bool lets_go_within(Workers& workers, const Attachment& attachment, std::chrono::seconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (workers.connect(attachment).status.clients > 0) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

}  // namespace

bool can_mount_in_kernel() { return ::geteuid() == 0 && ::access("/dev/loop-control", W_OK) == 0; }

void repair(Workers& workers, const Attachment& attachment, Repair extent) {
  reveal_owner(workers, attachment, attachment.path);
  const auto result = run_beside(workers, attachment,
                                 {mount_program(), "check", attachment.path, "-p",
                                  extent == Repair::journal ? "-Ejournal_only" : "-f"});
  if (result.status > kRepaired) {
    fail_on_input(ErrorCode::damaged,
                  "cannot recover the ext4 of '{}' ({}); repair a fork with e2fsck",
                  attachment.mount->ref, result.said);
  }
}

void mount_in_kernel(Workers& workers, const Attachment& attachment,
                     const image::Superblock& superblock) {
  // A guest must not give the host set-id programs or devices, nor have it panic on an error.
  std::string options = "loop,nosuid,nodev,errors=remount-ro";
  options += is_writable_mount(attachment) ? ",rw" : ",ro";
  // Otherwise only one sync would hear of lost data, and the next snapshot would succeed.
  if (superblock.has_journal) options += ",data_err=abort";
  if (const image::Region& place = superblock.place; place.at != 0) {
    options += fmt::format(",offset={},sizelimit={}", place.at, place.bytes);
  }
  const auto result = run_beside(
      workers, attachment,
      {"mount", "-t", "ext4", "-o", options, attachment.path, attachment.mount->directory});
  if (!is_mounted(attachment)) fail_to_mount(attachment, result.said);
}

void mount_confined(Workers& workers, const Attachment& attachment) {
  const bool writable = is_writable_mount(attachment);
  const os::Path socket = relay_socket(workers.root(), attachment);
  reveal_owner(workers, attachment, attachment.path);
  {
    const os::Fd listener = os::listen_at(socket, SOCK_SEQPACKET);
    OnExit remove_socket{[&] { ::unlink(socket.c_str()); }};
    // Root's mount is for all users, as the files' owners and modes allow. Any other is for its
    // user alone, who may use every file.
    const bool is_shared = ::geteuid() == 0;
    const os::Fd device = os::mount_fuse(
        {.point = attachment.mount->directory,
         .type = S_IFDIR,
         .source = file_name_of(attachment),
         .subtype = "ext4",
         .read_only = !writable,
         .allow_other = is_shared,
         .options = fmt::format("{}max_read={}", is_shared ? "default_permissions," : "",
                                image::mounting::kLargestTransfer)});
    const auto result = run_beside(
        workers, attachment, {mount_program(), "serve", attachment.path, writable ? "rw" : "ro"},
        {device.get(), listener.get()});
    if (result.status != 0 && names_missing_feature(result.said)) {
      fail(ErrorCode::unsupported,
           "cannot mount '{}' ({}); read it with 'lamella cp', or as root pass --trusted",
           attachment.mount->ref, result.said);
    }
    if (result.status != 0) fail_to_mount(attachment, result.said);
    remove_socket.dismiss();
  }
  reveal_owner(workers, attachment, attachment.mount->directory);
}

os::Fd sync_directory_mount(Workers& workers, const Attachment& attachment) {
  if (!is_writable_mount(attachment)) return {};
  Synced synced = sync_file_system(workers, attachment, MountCommand::hold);
  if (!synced.reached) synced.failure = failure_of_unreached(workers, attachment);
  if (synced.failure) {
    fail(ErrorCode::failed,
         "'{0}' may lack what was written to {1} ({2}); run 'lamella umount {1}' to go on with "
         "what it has",
         attachment.name, attachment.mount->directory, *synced.failure);
  }
  return std::move(synced.hold);
}

std::optional<std::string> unmount_directory(Workers& workers, const Attachment& attachment) {
  const catalog::Mount& mount = *attachment.mount;
  // An unmount reports no error, and writes nothing if the file system is also mounted elsewhere.
  const auto failure = sync_file_system(workers, attachment, MountCommand::hold).failure;
  if (is_mounted(attachment)) {
    const auto result = run_beside(workers, attachment, unmount_command(attachment, false));
    if (result.status != 0) {
      fail(ErrorCode::busy, "cannot unmount {} ({}); end what uses it, or pass --force",
           mount.directory, result.said);
    }
  }
  // Once the relay has seen the unmount it answers no more, so this waits for the end of fuse2fs.
  sync_fuse2fs(workers, attachment, MountCommand::hold);
  if (!lets_go_within(workers, attachment, kUnmountingTime)) {
    fail(ErrorCode::busy,
         "'{0}' is no longer seen at {1}, but a container, a bind mount or a moved or covered "
         "directory still uses it; end that and run 'lamella umount {1}' again, or pass --force",
         mount.ref, mount.directory);
  }
  return failure ? failure : failure_of_unreached(workers, attachment);
}

std::optional<std::string> force_unmount(Workers& workers, const Attachment& attachment) try {
  if (!attachment.mount) return std::nullopt;
  // A worker that hangs would hang the unmount. Its replacement carries on where it stood.
  const auto process = workers.state_of(attachment)->process;
  if (process && !workers.ask_status(attachment)) process->signal(SIGKILL);

  const Synced synced = sync_file_system(workers, attachment, MountCommand::end);
  if (is_mounted(attachment) &&
      run_beside(workers, attachment, unmount_command(attachment, false)).status != 0) {
    run_beside(workers, attachment, unmount_command(attachment, true));
  } else {
    lets_go_within(workers, attachment, kUnmountingTime);
  }
  return synced.reached ? synced.failure : failure_of_unreached(workers, attachment);
} catch (const Error& error) {
  spdlog::error("'{}': unmounting without a sync: {}", attachment.name, error.what());
  return error.reason();
}

void report_lost_writes(const Attachment& attachment, const std::string& cause) {
  fail(ErrorCode::failed,
       "'{}' is unmounted, but may lack what was last written to {} ({}); mount it again and check "
       "those files",
       attachment.name, attachment.mount->directory, cause);
}

}  // namespace lamella::attachments
