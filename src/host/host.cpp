#include "host/host.h"

#include <fcntl.h>

#include <algorithm>

#include "host/attachments.h"

namespace lamella::host {
namespace {

os::Fd claim(const Root& root) {
  root.prepare();
  return root.lock();
}

// Without its catalog every layer would look unused, and be removed.
os::Path catalog_path(const Root& root, const LayerFiles& layers) {
  std::error_code missing;
  if (const auto size = std::filesystem::file_size(root.catalog(), missing); missing || size == 0) {
    if (!layers.list().empty()) {
      fail(ErrorCode::damaged, "{} is missing but layers exist; restore it from a backup",
           root.catalog().native());
    }
    os::open_file(root.catalog(), O_RDWR | O_CREAT);  // SQLite would let others read it.
  }
  return root.catalog();
}

}  // namespace

Host::Host(Root where)
    : root(std::move(where)),
      root_lock(claim(root)),
      layers(root.layers()),
      catalog(catalog_path(root, layers),
              [this](const auto& changes) { layers.remove(changes.freed); }),
      workers(root, catalog, layers),
      flattener(*this) {
  std::vector<LayerId> unrecorded;
  std::ranges::set_difference(layers.list(), catalog.begin().layers(),
                              std::back_inserter(unrecorded));
  layers.remove(unrecorded);
  resume_attachments(*this);
  flattener.chore.start();
}

}  // namespace lamella::host
