// The file system on top of a mounted attachment's FUSE file. All that uses that file is done by
// child processes, so the daemon stays free to replace the worker that they wait for.
#pragma once
#include "host/workers.h"

namespace lamella::host {

// Whether the kernel's ext4 would mount it, rather than fuse2fs.
bool mounts_in_kernel();
// Whether its directory shows it. False for an attachment that is no mount.
bool is_mounted(const Attachment& attachment);
// Whether it is a mount of the root that this one was copied or moved from.
bool is_inherited_mount(const Root& root, const Attachment& attachment);

enum class Repair : std::uint8_t { journal, everything };

// These need the lock on the attachment's name, and throw Error.
void repair(Workers& workers, const Attachment& attachment, Repair extent);
void mount_directory(Workers& workers, const Attachment& attachment);
// Sends what the host has cached to the disk. Does nothing unless it is mounted.
void sync_directory_mount(Workers& workers, const Attachment& attachment);
// Returns once the file system has let go of the disk. Refused while it is in use, unless `force`.
void unmount_directory(Workers& workers, const Attachment& attachment, bool force);

// Takes away whatever is left of it without waiting, and the directory if the attachment made it.
void clear_directory(const Attachment& attachment) noexcept;

}  // namespace lamella::host
