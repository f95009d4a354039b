#include "host/memory_files.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include "host/attachments.h"
#include "host/file_mount.h"
#include "host/guests.h"

namespace lamella::host {
namespace {

// No disk can be called so. Such a name's lock is always the last to be taken, so a caller may hold
// others.
constexpr std::string_view kMemoryNamePrefix = "memory:";

// A file has one owner and mode, so only clones that agree on those can share it.
os::Path memory_file_path(const Root& root, catalog::SnapshotId memory,
                          const os::Ownership& wanted) {
  const auto text = [](const auto& part) { return part ? std::to_string(*part) : std::string{}; };
  return root.path() / "run" /
         fmt::format("ram-{}-{}-{}-{}", static_cast<std::int64_t>(memory), text(wanted.user),
                     text(wanted.group), text(wanted.mode));
}

// Records the clone's files before any exists, so that no crash can leave them behind.
os::Path share_memory_file(Host& host, catalog::SnapshotId memory, const Attachment& clone,
                           const os::Path& directory) {
  os::Path path = memory_file_path(host.root, memory, clone.ownership);
  const auto name = fmt::format("{}{}", kMemoryNamePrefix, static_cast<std::int64_t>(memory));
  const auto guard = host.locks.lock({name});
  auto transaction = host.catalog.begin();
  const bool is_served = transaction.attachment_at(path).has_value();
  transaction.put_restore(clone.id, {path, directory});
  transaction.commit();
  if (!is_served) {
    attach_locked(host,
                  {.ref = name,
                   .transport = worker::Transport::file,
                   .socket = path,
                   .ownership = clone.ownership,
                   .nameless = memory},
                  {});
  }
  return path;
}

void put_restore_files(Host& host, const OpenCheckpoint& checkpoint, const Attachment& clone,
                       const os::Path& directory, bool may_be_jail) {
  const std::string state = read_state(host, checkpoint);
  const os::Path memory = share_memory_file(host, checkpoint.memory.id, clone, directory);
  // A jail hides the target of a link. Only root can make one, and only root can mount.
  if (may_be_jail && ::geteuid() == 0) {
    mount_again(memory, directory / vm::kMemoryName);
  } else if (::symlink(memory.c_str(), (directory / vm::kMemoryName).c_str()) != 0) {
    fail_errno("cannot create {}", (directory / vm::kMemoryName).native());
  }
  const os::Fd file = os::open_file(directory / vm::kStateName, O_WRONLY | O_CREAT | O_EXCL);
  os::write_all(file.get(), state);
  os::give_file(file.get(), clone.ownership, directory / vm::kStateName);
}

// The jail's user must be able to pass through them, whatever our umask.
void make_passable_directories(const os::Path& path) {
  if (std::filesystem::exists(path)) return;
  make_passable_directories(path.parent_path());
  if (::mkdir(path.c_str(), 0755) == 0) {
    os::give_file(os::open_file(path, O_PATH | O_DIRECTORY | O_NOFOLLOW).get(), {.mode = 0755},
                  path);
  } else if (errno != EEXIST) {
    fail_errno("cannot create {}", path.native());
  }
}

void require_room_in(const Root& root, const os::Path& directory, const os::Path& disk_path) {
  if (os::resolved(disk_path.parent_path()) != disk_path.parent_path() || root.owns(disk_path)) {
    fail(ErrorCode::invalid, "{} lies behind a link, or in the root; choose another directory",
         disk_path.native());
  }
  for (const char* name : {vm::kMemoryName, vm::kStateName}) {
    // Not stat, which would wait for the worker of a FUSE file.
    if (os::Fd{::open((directory / name).c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC)}) {
      fail(ErrorCode::exists, "{} exists; remove it, or choose another directory",
           (directory / name).native());
    }
  }
}

}  // namespace

void serve_to_guest(Host& host, const OpenCheckpoint& checkpoint, const std::string& disk,
                    pid_t keeper) {
  const auto guard = host.locks.lock({disk});
  const auto guest = guest_on(host, disk);
  if (!guest || guest->attachment.lease.value().pid != keeper) {
    fail(ErrorCode::not_found, "this process is starting no guest on '{}'; restore it again", disk);
  }
  put_restore_files(host, checkpoint, guest->attachment, guest->directory, false);
}

void check_directory(const Host& host, const OpenCheckpoint& checkpoint, const os::Path& directory,
                     const os::Ownership& ownership) {
  if (checkpoint.description.disk_path.empty()) {
    fail(ErrorCode::unsupported, "{} loads no checkpoint from files; use 'lamella restore'",
         checkpoint.description.vmm);
  }
  os::check_ownership(ownership);
  require_room_in(host.root, directory, directory / checkpoint.description.disk_path);
}

Attachment prepare_directory(Host& host, const OpenCheckpoint& checkpoint, const std::string& disk,
                             const os::Path& directory, const os::Ownership& ownership) {
  const os::Path disk_path = directory / checkpoint.description.disk_path;
  const auto guard = host.locks.lock({disk, disk_path, directory / vm::kStateName});
  check_directory(host, checkpoint, directory, ownership);
  make_passable_directories(disk_path.parent_path());
  Attachment attachment = attach_locked(host,
                                        {.ref = disk,
                                         .transport = worker::Transport::file,
                                         .socket = disk_path,
                                         .ownership = ownership},
                                        {});
  try {
    put_restore_files(host, checkpoint, attachment, directory, true);
  } catch (...) {
    end_attachment(host, attachment, true);
    throw;
  }
  return attachment;
}

bool remove_restore_files(Host& host, const Attachment& attachment) {
  const auto restore = host.catalog.begin().restore_of(attachment.id);
  if (!restore) return false;
  const os::Path directory = restore->directory;
  const os::Path memory = directory / vm::kMemoryName;
  if (char ignored = 0; ::readlink(memory.c_str(), &ignored, 1) > 0) {
    ::unlink(memory.c_str());
  } else {
    unmount_file(host.root, {.path = memory, .made_path = true});
  }
  ::unlink((directory / vm::kStateName).c_str());
  return true;
}

void end_unused_memory_files(Host& host) {
  for (const auto& state : host.workers.states()) {
    const Attachment& file = state.attachment;
    const auto is_used = [&] { return host.catalog.begin().is_restored_from(file.path); };
    if (!file.name.starts_with(kMemoryNamePrefix) || is_used()) continue;
    const auto guard = host.locks.lock({file.name});
    try {
      if (host.workers.state_of(file) && !is_used()) end_attachment(host, file, true);
    } catch (const Error& error) {
      spdlog::warn("cannot stop serving '{}': {}", file.name, error.what());
    }
  }
}

}  // namespace lamella::host
