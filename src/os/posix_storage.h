#pragma once
#include <memory>

#include "os/fd.h"
#include "os/storage.h"

namespace lamella::os {

std::shared_ptr<File> make_posix_file(Fd fd);
// Borrowed. -1 unless the file was made by make_posix_file.
int descriptor_of(const File& file) noexcept;

// A mapped file that is never synced. It must lie on the same file system as the files whose
// unsynced state it describes. Throws Error.
std::unique_ptr<LastingMemory> make_lasting_memory(Fd fd);

}  // namespace lamella::os
