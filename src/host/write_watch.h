// Linux tells of a failed write-back on each descriptor that was open at the time, but on a newer
// one only if nobody has heard of it yet. A worker that is killed in the call that hears of it
// would take the news along, so the daemon keeps descriptors of its own.
#pragma once
#include <map>
#include <mutex>
#include <vector>

#include "catalog/records.h"
#include "os/files.h"

namespace lamella::host {

// Threads: any.
class WriteWatch {
 public:
  // Passes over a file that does not open: a worker must be adopted on a failed host too.
  void begin(catalog::LayerId layer, const std::vector<os::Path>& files);
  // Returns whether a write-back has failed since begin().
  bool end(catalog::LayerId layer) noexcept;
  void forget(catalog::LayerId layer) noexcept { take(layer); }

 private:
  std::vector<os::Fd> take(catalog::LayerId layer) noexcept;

  std::mutex mutex_;
  std::map<catalog::LayerId, std::vector<os::Fd>> watched_;
};

}  // namespace lamella::host
