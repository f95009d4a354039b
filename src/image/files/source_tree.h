#pragma once
#include <functional>

#include "image/files/extractor.h"
#include "image/files/records.h"

namespace lamella::image::files {

using SendRecord = std::function<void(const Record&)>;

// Sends a regular file or a directory of the host, and then the end mark. A symlink is followed
// only if it is `source` itself. Throws Error.
Copied send_source(const os::Path& source, bool contents_only, const SendRecord& send);

}  // namespace lamella::image::files
