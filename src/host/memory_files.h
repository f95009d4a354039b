// A checkpoint as the files that Firecracker loads.
//
// Its memory is one read-only FUSE file, which every clone maps privately: a page is fetched when
// the first clone touches it, and all share it until they write to it. The file is an attachment of
// its own, and ends with the last of the clones' attachments.
#pragma once
#include <string>

#include "host/checkpoints.h"

namespace lamella::host {

// Puts the memory and the state into the directory of the guest that `keeper` is starting.
void serve_to_guest(Host& host, const OpenCheckpoint& checkpoint, const std::string& disk,
                    pid_t keeper);

// Throws what prepare_directory() would for these, and changes nothing.
void check_directory(const Host& host, const OpenCheckpoint& checkpoint, const os::Path& directory,
                     const os::Ownership& ownership);

// Attaches the disk in `directory`, where the state expects it, with the memory and the state
// beside it. They go when the disk is detached.
Attachment prepare_directory(Host& host, const OpenCheckpoint& checkpoint, const std::string& disk,
                             const os::Path& directory, const os::Ownership& ownership);

// For an attachment that is about to go. Returns whether it had any.
bool remove_restore_files(Host& host, const Attachment& attachment);
// May be called with the locks of other names.
void end_unused_memory_files(Host& host);

}  // namespace lamella::host
