#include "host/write_watch.h"

#include <fcntl.h>

#include <algorithm>

namespace lamella::host {

void WriteWatch::begin(catalog::LayerId layer, const std::vector<os::Path>& files) {
  std::vector<os::Fd> opened;
  for (const os::Path& file : files) {
    os::Fd fd{::open(file.c_str(), O_RDONLY | O_CLOEXEC)};
    if (fd) opened.push_back(std::move(fd));
  }
  const std::scoped_lock lock{mutex_};
  watched_.try_emplace(layer, std::move(opened));
}

bool WriteWatch::end(catalog::LayerId layer) noexcept {
  // Waiting for any range reports the errors of the whole file.
  return std::ranges::any_of(take(layer), [](const os::Fd& file) {
    return ::sync_file_range(file.get(), 0, 1, SYNC_FILE_RANGE_WAIT_AFTER) != 0;
  });
}

std::vector<os::Fd> WriteWatch::take(catalog::LayerId layer) noexcept {
  const std::scoped_lock lock{mutex_};
  auto node = watched_.extract(layer);
  return node ? std::move(node.mapped()) : std::vector<os::Fd>{};
}

}  // namespace lamella::host
