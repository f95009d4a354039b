// Bytes in and out of the root.
#pragma once
#include <string>

#include "host/host.h"
#include "host/importer.h"
#include "os/progress.h"

namespace lamella::host {

catalog::Snapshot import_image(Host& host, ImportRequest request, const std::string& name,
                               const Progress& progress);

struct Exported {
  std::uint64_t size_bytes = 0;
  std::uint64_t data_bytes = 0;
};

// Refuses what an export must not replace. Returns the permissions that the new file should have.
mode_t require_replaceable(const Host& host, const os::Path& file);

// Writes a sparse raw image, which replaces `file` only once it is whole.
Exported export_raw(Host& host, const std::string& ref, const os::Path& file,
                    const Progress& progress);

}  // namespace lamella::host
