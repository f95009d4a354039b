// lamella-load: one load on any vhost-user-blk back end. It prints "ready" as the measurement
// begins, and one line of JSON at its end.
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "load.h"
#include "os/error.h"
#include "settings.h"

namespace lamella::bench {
namespace {

void announce() {
  std::puts("ready");
  std::fflush(stdout);
}

// Set once standard input closes, if the settings give no other end.
const std::atomic<bool>& cancellation(const Settings& settings) {
  static std::atomic<bool> cancelled = false;
  if (settings.seconds > 0 || settings.requests > 0) return cancelled;
  std::thread{[] {
    char ignored = 0;
    while (::read(STDIN_FILENO, &ignored, 1) > 0) {
    }
    cancelled = true;
  }}.detach();
  return cancelled;
}

Tally pass_time(const Limit& limit, Seconds nap) {
  announce();
  Tally tally;
  while (!tally.out_of_time(limit)) {
    std::this_thread::sleep_for(nap);
    tally.record(0);
  }
  return tally;
}

Tally measure(const Settings& settings) {
  const Limit limit{Seconds{settings.seconds}, settings.requests, cancellation(settings)};
  if (settings.work == Work::spin) return pass_time(limit, {});
  Load load{settings};
  if (settings.work == Work::idle) return pass_time(limit, Seconds{0.01});
  if (settings.warm_up > 0) load.run({Seconds{settings.warm_up}, 0, limit.cancelled});
  announce();
  std::this_thread::sleep_for(Seconds{settings.delay});
  return load.run(limit);
}

}  // namespace
}  // namespace lamella::bench

int main(int count, char** arguments) {
  using namespace lamella::bench;
  try {
    const Tally tally = measure(parse_settings({arguments + 1, arguments + count}));
    fmt::print("{{\"requests\": {}, \"seconds\": {}, \"longest_gap\": {}}}\n", tally.requests(),
               tally.elapsed().count(), tally.longest_gap().count());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lamella-load: %s\n", error.what());
    return 1;
  }
}
