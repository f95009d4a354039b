// Pax archives, sent to the daemon as data. Sockets are left out, since tar cannot hold them.
// Both throw Error.
#pragma once
#include "image/files/parser/file_system.h"

namespace lamella::image::files {

void send_tar(FileSystem& files);

// An OCI layer that turns the tree of `base` into that of `files`, or holds all of it.
void send_oci_layer(FileSystem* base, FileSystem& files);

}  // namespace lamella::image::files
