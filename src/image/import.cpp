#include "image/import.h"

#include <sys/stat.h>

#include "image/importers.h"
#include "image/units.h"
#include "os/error.h"
#include "os/printable.h"

namespace lamella::image {
namespace {

std::uint64_t whole_sectors(std::uint64_t size) {
  if (size > block::kLargestDiskBytes) {
    fail(ErrorCode::invalid, "a disk holds at most 16 TiB less 4 KiB; give a smaller --size");
  }
  return round_up(size, block::kSectorBytes);
}

std::string_view kind_of_stream(mode_t mode) {
  if (S_ISFIFO(mode)) return "a pipe";
  return S_ISSOCK(mode) ? "a socket" : "a character device";
}

}  // namespace

void import_source(const os::Path& source, const ImportOptions& options, Target& target,
                   const Progress& progress) {
  ImportOptions checked = options;
  if (options.size) checked.size = whole_sectors(*options.size);
  const Progress report = progress ? progress : Progress([](std::uint64_t, std::uint64_t) {});

  // Look before opening: opening a pipe may block, and opening a device may act on it.
  const std::string name = printable(source.native());
  struct stat info{};
  if (::stat(source.c_str(), &info) != 0) fail_errno("cannot open {}", name);
  if (S_ISDIR(info.st_mode)) {
    import_directory(source, checked, target, report);
  } else if (S_ISREG(info.st_mode) || S_ISBLK(info.st_mode)) {
    import_raw(source, checked, target, report);
  } else {
    fail(ErrorCode::invalid, "{} is {}; give a raw image file, a block device or a directory", name,
         kind_of_stream(info.st_mode));
  }
}

}  // namespace lamella::image
