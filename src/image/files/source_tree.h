#pragma once
#include "image/files/extractor.h"
#include "image/files/parser_process.h"

namespace lamella::image::files {

// Sends a regular file or a directory of the host, and then the end mark. A symlink is followed
// only if it is `source` itself. Throws Error.
Copied send_source(const os::Path& source, bool contents_only, ParserProcess& parser);

}  // namespace lamella::image::files
