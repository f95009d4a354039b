#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "image/file_reader.h"
#include "image/importers.h"
#include "image/printable.h"
#include "image/units.h"
#include "os/size_text.h"

namespace lamella::image {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::size_t at;
  std::string_view magic;
  std::string_view kind;
  std::string_view next_step;
};

constexpr std::string_view kConvert = "convert it with `qemu-img convert -O raw` and import that";
constexpr std::string_view kUnpack = "unpack it and import the result";

// Files that would import without complaint, and then fail to boot with no hint of why.
constexpr auto kNotRaw = std::to_array<Signature>({
    {0, "QFI\xfb", "a qcow2 image", kConvert},
    {0, "KDMV", "a VMDK image", kConvert},
    {0, "# Disk DescriptorFile", "a VMDK image", kConvert},
    {0, "vhdxfile", "a VHDX image", kConvert},
    {0, "conectix", "a VHD image", kConvert},
    {64, "\x7f\x10\xda\xbe", "a VDI image", kConvert},
    {257, "ustar", "a tar archive", kUnpack},
    {0, "PK\x03\x04", "a zip archive", kUnpack},
    {0, "\x1f\x8b\x08", "a gzip stream", kUnpack},
    {0, "\x28\xb5\x2f\xfd", "a zstd stream", kUnpack},
    {0, "\3757zXZ\0"sv, "an xz stream", kUnpack},
    {4, "1AY&SY", "a bzip2 stream", kUnpack},
    {0, "\x04\x22\x4d\x18", "an lz4 stream", kUnpack},
});

void refuse_other_formats(int fd, const std::string& name) {
  std::array<char, block::kSectorBytes> sector{};
  if (TEMP_FAILURE_RETRY(::pread(fd, sector.data(), sector.size(), 0)) < 0) {
    fail_errno("cannot read {}", name);
  }
  const std::string_view head(sector.data(), sector.size());
  for (const Signature& signature : kNotRaw) {
    if (head.substr(signature.at).starts_with(signature.magic)) {
      fail(ErrorCode::unsupported, "{} is {}, not a raw disk image; {}", name, signature.kind,
           signature.next_step);
    }
  }
}

std::uint64_t size_of(int fd, const std::string& name) {
  const off_t end = ::lseek(fd, 0, SEEK_END);  // Unlike fstat, this knows a block device's size.
  if (end < 0) fail_errno("cannot find the size of {}", name);
  const auto size = static_cast<std::uint64_t>(end);
  if (size == 0) {
    fail(ErrorCode::invalid, "{} is empty; for a blank disk use `lamella create --size`", name);
  }
  if (size > block::kLargestDiskBytes) {
    fail(ErrorCode::invalid,
         "{} is {}, and a disk holds at most 16 TiB less 4 KiB; import a smaller image", name,
         format_size(size));
  }
  return size;
}

}  // namespace

void import_raw(const os::Path& source, const ImportOptions& options, Target& target,
                const Progress& progress) {
  const std::string name = printable(source.native());
  const os::Fd fd{::open(source.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
  if (!fd) fail_errno("cannot open {}", name);
  const std::uint64_t size = size_of(fd.get(), name);
  refuse_other_formats(fd.get(), name);
  const std::uint64_t padded = round_up(size, block::kSectorBytes);
  if (options.size.value_or(padded) < padded) {
    fail(ErrorCode::invalid,
         "{} is {}, and an image is never cut; leave out --size or give at least {} bytes", name,
         format_size(size), padded);
  }
  target.set_size(options.size.value_or(padded));

  FileReader reader(fd.get(), size, [&] { return std::string(name); });
  const std::uint64_t total = reader.survey().bytes;
  std::vector<std::byte> buffer(kMebibyte);
  std::uint64_t done = 0;
  for (Piece piece = reader.next(buffer); !piece.bytes.empty(); piece = reader.next(buffer)) {
    progress(std::min(done, total), total);
    target.write(piece.at, piece.bytes);
    done += piece.bytes.size();
  }
  progress(total, total);
}

}  // namespace lamella::image
