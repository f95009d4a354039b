// Exports that are not raw. Each replaces `file` only once it is whole, and returns its length.
#pragma once
#include "host/host.h"
#include "os/progress.h"

namespace lamella::host {

std::uint64_t export_qcow2(Host& host, const std::string& ref, const os::Path& file,
                           const Progress& progress);

std::uint64_t export_tar(Host& host, const std::string& ref, const os::Path& file,
                         const Progress& progress);

// The change from `base`, or the whole tree.
std::uint64_t export_oci_layer(Host& host, const std::optional<std::string>& base,
                               const std::string& ref, const os::Path& file,
                               const Progress& progress);

}  // namespace lamella::host
