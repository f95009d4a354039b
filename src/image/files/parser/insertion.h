#pragma once
#include "image/files/parser/file_system.h"

namespace lamella::image::files {

// Puts the tree that the daemon sends at `path`, or inside it if that is a directory, and sends the
// changed blocks back. `owner` is USER[:GROUP], or empty for root. Throws Error.
void insert_tree(FileSystem& files, const std::string& path, const std::string& owner);

}  // namespace lamella::image::files
