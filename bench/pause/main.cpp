// lamella-pause WAY PAGES BYTES prints for how many milliseconds one way of capturing a guest's
// memory stops that guest. WAY is fork, copy or recopy; PAGES is small or huge.
#include <lamella/lamella.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

namespace {

char* map_memory(std::size_t bytes, bool huge) {
  void* start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::runtime_error{"cannot map that much memory"};
  ::madvise(start, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return static_cast<char*>(start);
}

template <typename Work>
double milliseconds_of(Work work) {
  const auto began = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>{std::chrono::steady_clock::now() - began}
      .count();
}

double fork_pause(const iovec& ram) {
  lamella_memory* frozen = nullptr;
  const double pause = milliseconds_of([&] {
    if (lamella_memory_freeze(&ram, 1, &frozen) != LAMELLA_OK) {
      throw std::runtime_error{lamella_error_message()};
    }
  });
  lamella_memory_release(frozen);
  return pause;
}

// A buffer that is kept from an earlier copy takes no faults, but doubles the guest's memory.
double copy_pause(const iovec& ram, bool huge, bool kept) {
  char* const copy = map_memory(ram.iov_len, huge);
  if (kept) std::memset(copy, 2, ram.iov_len);
  const double pause = milliseconds_of([&] { std::memcpy(copy, ram.iov_base, ram.iov_len); });
  if (copy[ram.iov_len - 1] != 1) throw std::runtime_error{"the copy is wrong"};
  return pause;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view way = argc == 4 ? argv[1] : "";
  if (way != "fork" && way != "copy" && way != "recopy") {
    throw std::runtime_error{"usage: lamella-pause fork|copy|recopy small|huge BYTES"};
  }
  const bool huge = std::string_view{argv[2]} == "huge";
  const std::size_t bytes = std::stoull(argv[3]);
  const iovec ram{std::memset(map_memory(bytes, huge), 1, bytes), bytes};
  std::printf("%f\n", way == "fork" ? fork_pause(ram) : copy_pause(ram, huge, way == "recopy"));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "lamella-pause: %s\n", error.what());
  return 1;
}
