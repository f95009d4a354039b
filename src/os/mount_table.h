#pragma once
#include <optional>
#include <string>

#include "os/files.h"

namespace lamella::os {

struct MountEntry {
  std::string type;
  std::string source;
};

// The topmost mount at a resolved path. It touches no file system, so a dead or stalled one cannot
// block it. Throws Error.
std::optional<MountEntry> mount_at(const Path& path);

// An absolute path as the table spells it. The last part need not exist, and is asked only whether
// it is a link, which a dead or stalled mount cannot block either. Throws Error.
Path resolved_mount_point(const Path& path);

}  // namespace lamella::os
