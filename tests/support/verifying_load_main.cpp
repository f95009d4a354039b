// lamella-verifying-load vhost-user|nbd|file PATH: keeps one connection under a VerifyingLoad until
// its input ends. It answers each line of input with the number of finished requests:
//
//   progress     once requests that began after this line have finished
//   mark         having noted what a snapshot that is taken from now on must hold
//   check FILE   having checked an export of that snapshot
#include <poll.h>

#include <cstdio>
#include <iostream>
#include <string>

#include "support/settings.h"
#include "support/verifying_load.h"

namespace {

using namespace lamella;
using namespace lamella::test;

std::unique_ptr<LoadTarget> open_target(const std::string& transport, const os::Path& path) {
  if (transport == "nbd") return make_nbd_target(path);
  if (transport == "file") return make_file_target(path);
  // As Firecracker: no in-flight region and no acknowledgements.
  return make_vhost_target(path, {.protocol_features = vhost::kConfig});
}

bool has_input() {
  pollfd event{.fd = STDIN_FILENO, .events = POLLIN};
  return ::poll(&event, 1, 0) > 0;
}

void run(LoadTarget& target) {
  VerifyingLoad load{target, first_seed()};
  VerifyingLoad::Floors mark;
  for (std::string line;;) {
    while (!has_input()) load.step();
    if (!std::getline(std::cin, line)) break;
    if (line == "mark") {
      mark = load.floors();
    } else if (line.starts_with("check ")) {
      load.check_copy(line.substr(line.find(' ') + 1), mark);
    } else {
      const std::uint64_t enough = load.finished_requests() + 4 * LoadTarget::kDepth;
      while (load.finished_requests() < enough) load.step();
    }
    std::cout << load.finished_requests() << '\n' << std::flush;
  }
  load.finish();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fputs("usage: lamella-verifying-load vhost-user|nbd|file PATH\n", stderr);
    return 2;
  }
  run(*open_target(argv[1], argv[2]));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
