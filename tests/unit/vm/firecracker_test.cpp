// What can be checked without Firecracker. tests/e2e/test_firecracker.py runs the real one.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <map>
#include <thread>

#include "os/error.h"
#include "os/tool.h"
#include "vm/firecracker_files.h"
#include "vm/firecracker_kernel.h"
#include "vm/firecracker_mark.h"

namespace lamella::vm {
namespace {

std::string bzimage_around(const std::string& payload) {
  std::string image(3 * 512 + 7, '\0');
  image[0x1f1] = 2;
  image.replace(0x202, 4, "HdrS");
  image[0x248] = 7;
  image[0x24c] = static_cast<char>(payload.size());
  return image + payload + "the decompressor";
}

TEST(FirecrackerKernel, FindsThePayloadAndItsCompression) {
  const std::string zstd = bzimage_around("\x28\xb5\x2f\xfd-frame-SIZE");
  EXPECT_EQ(payload_of(zstd).value().program, "zstd");
  EXPECT_EQ(payload_of(zstd).value().compressed, "\x28\xb5\x2f\xfd-frame-");
  const std::string gzip = bzimage_around("\x1f\x8b-member-SIZE");
  EXPECT_EQ(payload_of(gzip).value().compressed, "\x1f\x8b-member-SIZE");

  EXPECT_FALSE(payload_of(bzimage_around("an unknown format")));
  EXPECT_FALSE(payload_of(gzip.substr(0, 3 * 512 + 10)));
  EXPECT_FALSE(payload_of("short"));
}

// The first byte of each page that was mentioned.
struct PageNotes final : MemorySink {
  void set_size(std::uint64_t bytes) override { size = bytes; }
  void put(std::uint64_t at, std::span<const std::byte> bytes) override {
    for (std::size_t i = 0; i < bytes.size(); i += kPageBytes) {
      pages[(at + i) / kPageBytes] = static_cast<char>(bytes[i]);
    }
  }
  void put_zeros(std::uint64_t at, std::uint64_t bytes) override {
    for (std::uint64_t i = 0; i < bytes; i += kPageBytes) pages[(at + i) / kPageBytes] = 0;
  }

  std::uint64_t size = 0;
  std::map<std::uint64_t, char> pages;
};

TEST(FirecrackerMemory, AHoleIsUnchangedInADiffAndWrittenZerosAreNot) {
  const os::Fd file = os::memory_file();
  if (!keeps_exact_holes(file.get())) GTEST_SKIP() << "shared memory has huge pages here";
  ASSERT_EQ(::ftruncate(file.get(), 6 * kPageBytes), 0);
  for (const auto& [page, fill] : std::map<off_t, char>{{1, 'a'}, {2, 0}, {4, 'b'}}) {
    const std::string bytes(kPageBytes, fill);
    ASSERT_EQ(::pwrite(file.get(), bytes.data(), bytes.size(), page * 4096), 4096);
  }
  PageNotes diff;
  read_memory_file(file.get(), true, diff);
  EXPECT_EQ(diff.size, 6 * kPageBytes);
  EXPECT_EQ(diff.pages, (decltype(diff.pages){{1, 'a'}, {2, 0}, {4, 'b'}}));
  PageNotes full;
  read_memory_file(file.get(), false, full);
  EXPECT_EQ(full.pages, (decltype(full.pages){{0, 0}, {1, 'a'}, {2, 0}, {3, 0}, {4, 'b'}, {5, 0}}));

  ASSERT_EQ(::ftruncate(file.get(), 100), 0);
  EXPECT_THROW(read_memory_file(file.get(), true, diff), Error);
}

TEST(FirecrackerMark, HoldsUntilTheApiThreadWakes) {
  EXPECT_EQ(firecracker_mark(::getpid()), "");
  EXPECT_FALSE(undisturbed_since(""));

  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe2(ends.data(), O_CLOEXEC), 0);
  const os::Fd requests{ends[0]};
  std::thread api{[&] {
    for (char request = 0; ::read(requests.get(), &request, 1) == 1;) {
    }
  }};
  ::pthread_setname_np(api.native_handle(), "fc_api");
  const auto take_mark = [] {
    std::string mark;
    // A thread that is starting may also sleep on a lock.
    while (mark.empty() || mark != firecracker_mark(::getpid()))
      mark = firecracker_mark(::getpid());
    return mark;
  };

  const std::string first = take_mark();
  EXPECT_EQ(undisturbed_since(first), ::getpid());
  os::write_all(ends[1], "!");
  EXPECT_FALSE(undisturbed_since(first));
  const std::string second = take_mark();
  EXPECT_FALSE(undisturbed_since(first));
  EXPECT_EQ(undisturbed_since(second), ::getpid());

  ::close(ends[1]);
  api.join();
  EXPECT_FALSE(undisturbed_since(second));
}

}  // namespace
}  // namespace lamella::vm
