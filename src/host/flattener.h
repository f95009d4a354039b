#pragma once
#include <mutex>
#include <set>
#include <string>

#include "catalog/records.h"
#include "host/chore.h"

namespace lamella::host {

struct Host;

// Merges the top layers of what is attached once they grow many, and swaps the result in under the
// worker. A merged layer is only a shortcut: the layers that it stands for stay. Threads: any.
class Flattener {
 public:
  explicit Flattener(Host& host) : host_(host) {}

  // The stack beneath this name may have grown.
  void consider(const std::string& name);
  // Any worker's layers may have been replaced. `stuck` says that some guest waits for that.
  void consider_all(bool stuck = false);

  Chore chore{"flatten", [this](const std::stop_token& stop) { run(stop); }};
  // Apart from the merging, and never waiting for a name, since a guest may be waiting for it.
  Chore restacker{"restack", [this](const std::stop_token&) { restack_all(); }};

 private:
  void run(const std::stop_token& stop);
  void want_restack(const std::string& name, std::chrono::milliseconds within = {});
  void restack_all();

  Host& host_;
  std::mutex mutex_;
  std::set<std::string> names_;
  std::set<std::string> to_restack_;
  bool stuck_ = false;
};

// Has the worker read through the layers that the catalog gives it now. Needs the name's lock.
void restack(Host& host, const catalog::Attachment& attachment);

struct Flattened {
  std::size_t depth_before = 0;
  std::size_t depth = 0;
};

// Merges all that `ref` reads through, down to its image or a lazy layer.
Flattened flatten(Host& host, const std::string& ref, const Progress& progress);

}  // namespace lamella::host
