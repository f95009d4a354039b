// Bytes in and out of the root.
#pragma once
#include <string>

#include "host/host.h"
#include "image/import.h"
#include "os/progress.h"

namespace lamella::host {

catalog::Snapshot import_image(Host& host, const os::Path& source, const std::string& name,
                               image::ImportOptions options, const Progress& progress);

struct Exported {
  std::uint64_t size_bytes = 0;
  std::uint64_t data_bytes = 0;
};

// Writes a sparse raw image, which replaces `file` only once it is whole.
Exported export_raw(Host& host, const std::string& ref, const os::Path& file,
                    const Progress& progress);

}  // namespace lamella::host
