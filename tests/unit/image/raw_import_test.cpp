#include <fcntl.h>
#include <linux/loop.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "block/device.h"
#include "unit/image/rig.h"

namespace lamella::image {
namespace {

class RawImport : public testing::Test {
 protected:
  void import(const ImportOptions& options = {}, const Progress& progress = {}) {
    import_source(source, options, target, progress);
  }

  os::TemporaryDirectory directory;
  os::Path source = directory.path() / "source";
  FileTarget target;
};

TEST_F(RawImport, PadsAnOddSize) {
  const std::string bytes = noise(3 * kMiB + 1);
  put_file(source, bytes);
  import();
  ASSERT_EQ(target.size, 3 * kMiB + 512);
  EXPECT_TRUE(target.bytes_at(0, target.size) == bytes + std::string(511, '\0'));
}

TEST_F(RawImport, ReadsOnlyTheDataOfASparseFile) {
  put_file(source, "middle", 5 * kTiB + 7);
  std::filesystem::resize_file(source, 8 * kTiB);
  std::uint64_t last_done = 0;
  std::uint64_t last_total = 0;
  import({}, [&](std::uint64_t done, std::uint64_t total) {
    last_done = done;
    last_total = total;
  });
  EXPECT_EQ(target.size, 8 * kTiB);
  EXPECT_EQ(target.bytes_at(5 * kTiB + 7, 6), "middle");
  EXPECT_LE(target.bytes_written, 2 * kMiB);
  EXPECT_EQ(last_done, target.bytes_written);
  EXPECT_EQ(last_total, target.bytes_written);
}

TEST_F(RawImport, GrowsButNeverCuts) {
  put_file(source, noise(5000));
  EXPECT_TRUE(refuses([&] { import({.size = 4096}); }, "at least 5120 bytes"));
  EXPECT_TRUE(refuses([&] { import({.size = block::kLargestDiskBytes + 1}); }, "at most 16 TiB"));
  import({.size = kGiB + 1});
  EXPECT_EQ(target.size, kGiB + 512);
  EXPECT_EQ(target.bytes_at(0, 5000), noise(5000));
}

TEST_F(RawImport, RefusesWhatIsNoImage) {
  EXPECT_TRUE(refuses([&] { import(); }, "No such file"));
  put_file(source, "");
  EXPECT_TRUE(refuses([&] { import(); }, "is empty"));
  source = directory.path() / "two\nlines";
  ASSERT_EQ(::mkfifo(source.c_str(), 0600), 0);
  EXPECT_TRUE(refuses([&] { import(); }, "two\\x0alines is a pipe"));
  source = "/dev/null";
  EXPECT_TRUE(refuses([&] { import(); }, "is a character device"));
  EXPECT_EQ(target.size, 0);
}

TEST_F(RawImport, RefusesAnUnreadableFile) {
  put_file(source, "secret");
  ASSERT_EQ(::chmod(source.c_str(), 0), 0);
  const OrdinaryUser user;
  EXPECT_TRUE(refuses([&] { import(); }, "Permission denied"));
}

TEST_F(RawImport, RefusesAFileBeyondTheLargestDisk) {
  const os::TemporaryDirectory in_memory("/dev/shm");  // No file on ext4 can be so large.
  source = in_memory.path() / "huge";
  put_file(source, "x", block::kLargestDiskBytes);
  EXPECT_TRUE(refuses([&] { import(); }, "at most 16 TiB"));
}

TEST_F(RawImport, RefusesOtherDiskFormats) {
  for (const auto& [format, kind] : {std::pair{"qcow2", "qcow2"},
                                     {"vmdk", "VMDK"},
                                     {"vhdx", "VHDX"},
                                     {"vpc", "VHD"},
                                     {"vdi", "VDI"}}) {
    ASSERT_TRUE(runs({"qemu-img", "create", "-f", format, source, "1M"}));
    EXPECT_TRUE(refuses([&] { import(); }, fmt::format("is a {} image", kind)));
  }
}

TEST_F(RawImport, RefusesArchivesAndCompressedStreams) {
  put_file(directory.path() / "member", "text");
  for (const auto& [option, kind] : {std::pair{"--format=gnu", "tar"},
                                     {"--format=pax", "tar"},
                                     {"--gzip", "gzip"},
                                     {"--xz", "xz"},
                                     {"--zstd", "zstd"},
                                     {"--bzip2", "bzip2"}}) {
    ASSERT_TRUE(runs({"tar", option, "-cf", source, "-C", directory.path(), "member"}));
    EXPECT_TRUE(refuses([&] { import(); }, fmt::format(" {} ", kind)));
  }
}

TEST_F(RawImport, NoticesAFileThatShrinks) {
  put_file(source, noise(3 * kMiB));
  const auto cut = [&](auto, auto) { std::filesystem::resize_file(source, kMiB); };
  EXPECT_TRUE(refuses([&] { import({}, cut); }, "shrank"));
}

TEST_F(RawImport, ReadsABlockDevice) {
  const os::Fd control{::open("/dev/loop-control", O_RDWR | O_CLOEXEC)};
  if (!control) GTEST_SKIP() << "needs root and loop devices";
  const std::string bytes = noise(2 * kMiB + 512);
  put_file(source, bytes);
  const os::Fd backing = os::open_file(source, O_RDONLY);
  const loop_config config{.fd = static_cast<std::uint32_t>(backing.get()),
                           .info = {.lo_flags = LO_FLAGS_AUTOCLEAR}};
  os::Fd loop;
  do {  // Another process may take the free device first.
    source = fmt::format("/dev/loop{}", ::ioctl(control.get(), LOOP_CTL_GET_FREE));
    loop = os::open_file(source, O_RDONLY);
  } while (::ioctl(loop.get(), LOOP_CONFIGURE, &config) != 0 && errno == EBUSY);
  import();
  ASSERT_EQ(target.size, bytes.size());
  EXPECT_TRUE(target.bytes_at(0, bytes.size()) == bytes);
}

}  // namespace
}  // namespace lamella::image
