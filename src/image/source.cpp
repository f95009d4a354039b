#include "image/source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "block/device.h"
#include "os/encoding.h"
#include "os/error.h"
#include "os/printable.h"

namespace lamella::image {
namespace {

using namespace std::string_view_literals;

constexpr auto kFormatNames = std::to_array<std::string_view>(
    {"raw", "dir", "registry", "archive", "tar", "oci", "docker-archive", "disk", "qcow2", "vmdk",
     "vhdx", "vhd", "vdi", "qcow", "qed", "parallels", "dmg", "bochs", "cloop"});

constexpr Signature kTar{257, "ustar", "a tar archive", Wrapping::tar};
constexpr Signature kZip{0, "PK\x03\x04", "a zip archive", Wrapping::other_archive};
constexpr Signature kVhd{0, "conectix", "a VHD image", Wrapping::disk, Format::vhd};
constexpr Signature kVmdk{0, "# Disk DescriptorFile", "a VMDK image", Wrapping::disk, Format::vmdk};
constexpr Signature kDmg{0, "koly\0\0\0\4"sv, "a DMG image", Wrapping::disk, Format::dmg};

constexpr auto kSignatures = std::to_array<Signature>({
    {0, "QFI\xfb\0\0\0\1"sv, "a qcow image", Wrapping::disk, Format::qcow},
    {0, "QFI\xfb", "a qcow2 image", Wrapping::disk, Format::qcow2},
    {0, "QED\0"sv, "a QED image", Wrapping::disk, Format::qed},
    {0, "KDMV", "a VMDK image", Wrapping::disk, Format::vmdk},
    {0, "COWD", "a VMDK image", Wrapping::disk, Format::vmdk},
    kVmdk,
    {0, "vhdxfile", "a VHDX image", Wrapping::disk, Format::vhdx},
    kVhd,
    {64, "\x7f\x10\xda\xbe", "a VDI image", Wrapping::disk, Format::vdi},
    {0, "WithoutFreeSpace", "a Parallels image", Wrapping::disk, Format::parallels},
    {0, "WithouFreSpacExt", "a Parallels image", Wrapping::disk, Format::parallels},
    {0, "Bochs Virtual HD Image", "a Bochs image", Wrapping::disk, Format::bochs},
    {0, "#!/bin/sh\n#V2.0 Format\n", "a cloop image", Wrapping::disk, Format::cloop},
    {0, "\x1f\x8b\x08", "a gzip stream", Wrapping::compression},
    {0, "\x28\xb5\x2f\xfd", "a zstd stream", Wrapping::compression},
    {1, "\x2a\x4d\x18", "a zstd stream", Wrapping::compression},  // A skippable frame, as of pzstd.
    {0, "\3757zXZ\0"sv, "an xz stream", Wrapping::compression},
    {4, "1AY&SY", "a bzip2 stream", Wrapping::compression},
    {0, "\x04\x22\x4d\x18", "an lz4 stream", Wrapping::compression},
    {0, "\x02\x21\x4c\x18", "an lz4 stream", Wrapping::compression},
    {0, "LZIP", "an lzip stream", Wrapping::compression},
    {0, "\x5d\0\0"sv, "an lzma stream", Wrapping::compression},
    {0, "\x89LZO\0"sv, "an lzop stream", Wrapping::compression},
    {0, "\x1f\x9d", "a compress stream", Wrapping::compression},
    {0, "LRZI", "an lrzip stream", Wrapping::compression},
    {0, "GRZipII", "a grzip stream", Wrapping::compression},
    {0, "begin 6", "a uuencoded file", Wrapping::compression},
    {0, "begin-base64 ", "a uuencoded file", Wrapping::compression},
    {0, "\xed\xab\xee\xdb", "an RPM package", Wrapping::compression},
    kZip,
    {0, "PK\x05\x06", "a zip archive", Wrapping::other_archive},
    {0, "07070", "a cpio archive", Wrapping::other_archive},
    {0, "\xc7\x71", "a cpio archive", Wrapping::other_archive},
    {0, "\x71\xc7", "a cpio archive", Wrapping::other_archive},
    {0, "7z\xbc\xaf\x27\x1c", "a 7-Zip archive", Wrapping::other_archive},
    {0, "Rar!\x1a\x07", "a RAR archive", Wrapping::other_archive},
    {0, "!<arch>\n", "an ar archive", Wrapping::other_archive},
    {0, "xar!", "a xar archive", Wrapping::other_archive},
    {0, "MSCF\0\0\0\0"sv, "a CAB archive", Wrapping::other_archive},
    {2, "-lh", "an LHA archive", Wrapping::other_archive},
    {0, "WARC/", "a WARC archive", Wrapping::other_archive},
    {0, "#mtree", "an mtree listing", Wrapping::text},
    {0, "#\t   user: ", "an mtree listing", Wrapping::text},
    // A download that went wrong leaves one of these under the image's name.
    {0, "<!DOCTYPE ", "a web page", Wrapping::text},
    {0, "<!doctype ", "a web page", Wrapping::text},
    {0, "<html", "a web page", Wrapping::text},
    {0, "<?xml ", "an XML document", Wrapping::text},
    {0, "version https://git-lfs.", "a Git LFS pointer", Wrapping::text},
    {32769, kIsoMagic, "an ISO image", Wrapping::other_archive},
});
constexpr std::size_t kSignatureBytes = 36 * 1024;

bool matches(std::string_view bytes, const Signature& signature) {
  return signature.at < bytes.size() && bytes.substr(signature.at).starts_with(signature.magic);
}

// A tar of Unix V7, or one that starts with a volume label, has no magic but this sum.
bool has_tar_checksum(std::string_view head) {
  constexpr std::size_t kSumAt = 148;
  constexpr std::size_t kSumBytes = 8;
  if (head.size() < block::kSectorBytes) return false;
  unsigned long sum = 0;
  for (std::size_t at = 0; at < block::kSectorBytes; ++at) {
    sum += at >= kSumAt && at < kSumAt + kSumBytes ? ' ' : static_cast<unsigned char>(head[at]);
  }
  return std::strtoul(std::string{head.substr(kSumAt, kSumBytes)}.c_str(), nullptr, 8) == sum;
}

// The first line of a VMDK descriptor is only a comment. qemu-img goes by the first setting.
bool starts_like_vmdk_descriptor(std::string_view head) {
  head = without_byte_order_mark(head);
  for (;;) {
    head.remove_prefix(std::min(head.find_first_not_of(" \r\n"), head.size()));
    if (!head.starts_with('#')) break;
    head.remove_prefix(std::min(head.find('\n'), head.size()));
  }
  return head.starts_with("version=") && head.find("\nCID=") != std::string_view::npos;
}

// libarchive looks for these kinds of archive inside a program, which then extracts itself.
const Signature* archive_in_program(std::string_view program) {
  static constexpr auto kInside = std::to_array<Signature>({
      {0, "7z\xbc\xaf\x27\x1c\0"sv, "a self-extracting 7-Zip archive", Wrapping::other_archive},
      {0, "Rar!\x1a\x07", "a self-extracting RAR archive", Wrapping::other_archive},
      {0, "MSCF\0\0\0\0"sv, "a self-extracting CAB archive", Wrapping::other_archive},
      {0, "-lh5-", "a self-extracting LHA archive", Wrapping::other_archive},
  });
  const auto* found = std::ranges::find_if(kInside, [&](const Signature& signature) {
    return program.find(signature.magic) != std::string_view::npos;
  });
  return found != kInside.end() ? found : nullptr;
}

// A zip ends with a record whose last field is the length of the comment that follows it.
bool ends_like_zip(std::string_view tail) {
  constexpr std::size_t kRecordBytes = 22;
  const std::size_t at = tail.rfind("PK\x05\x06");
  if (at == std::string_view::npos || tail.size() - at < kRecordBytes) return false;
  const std::size_t low = static_cast<unsigned char>(tail[at + kRecordBytes - 2]);
  const std::size_t high = static_cast<unsigned char>(tail[at + kRecordBytes - 1]);
  return at + kRecordBytes + (high << 8U | low) == tail.size();
}

// Whatever cannot be read counts as raw, whose importer says what is wrong with it.
Format detect(const os::Path& path) {
  std::error_code ignored;
  if (is_directory(path, ignored)) {
    const bool is_layout =
        exists(path / "oci-layout", ignored) && exists(path / "index.json", ignored);
    if (is_layout) return Format::oci;
    const bool is_saved = is_regular_file(path / "manifest.json", ignored) &&
                          is_regular_file(path / "repositories", ignored);
    return is_saved ? Format::docker_archive : Format::directory;
  }
  if (!is_regular_file(path, ignored)) return Format::raw;
  const os::Fd fd{::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
  const Signature* signature = signature_of_file(fd.get());
  return signature != nullptr ? signature->format : Format::raw;
}

bool is_any(Format format, std::initializer_list<Format> formats) {
  return std::ranges::find(formats, format) != formats.end();
}

bool can_be(const std::string& location, Format format) {
  using enum Format;
  if (location.starts_with(kRegistryScheme)) return format == registry;
  if (location == kStandardInput) return !is_any(format, {raw, directory, registry});
  std::error_code ignored;
  if (!std::filesystem::exists(location, ignored)) return format != registry;
  if (std::filesystem::is_directory(location, ignored))
    return is_any(format, {directory, oci, docker_archive});
  return !is_any(format, {directory, registry});
}

void check_options(const Source& source, Format format) {
  using enum Format;
  const auto refuse = [](std::string_view option, std::string_view use) {
    fail(ErrorCode::invalid, "{} is only for {}; leave it out", option, use);
  };
  const bool may_be_saved_image = is_any(format, {archive, oci, docker_archive});
  if (!source.platform.empty() && !may_be_saved_image && format != registry) {
    refuse("--platform", "container images");
  }
  if (!source.tag.empty() && !may_be_saved_image) refuse("--tag", "layouts and image archives");
  if (source.plain_http && format != registry) refuse("--plain-http", "docker:// sources");
}

}  // namespace

std::string_view name_of(Format format) {
  return kFormatNames.at(static_cast<std::size_t>(format));
}

Format format_named(std::string_view name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  if (found == kFormatNames.end()) {
    fail(ErrorCode::invalid,
         "'{}' is not an import format; choose raw, dir, tar, oci, docker-archive or disk",
         printable(name));
  }
  return static_cast<Format>(found - kFormatNames.begin());
}

Format format_of(const Source& source) {
  const Format format = !source.format.empty()                         ? format_named(source.format)
                        : source.location.starts_with(kRegistryScheme) ? Format::registry
                        : source.location == kStandardInput            ? Format::archive
                                                                       : detect(source.location);
  if (!can_be(source.location, format)) {
    fail(ErrorCode::invalid, "{} cannot be read as {}; leave out --format, or name another source",
         source.location == kStandardInput ? "standard input" : printable(source.location),
         name_of(format));
  }
  check_options(source, format);
  return format;
}

bool is_program(std::string_view head) {
  return head.starts_with("MZ") || head.starts_with("\177ELF");
}

const Signature* signature_of(std::string_view head) {
  // A tar starts with a file's name, which may look like any of the others.
  if (matches(head, kTar) || has_tar_checksum(head)) return &kTar;
  const auto* found = std::ranges::find_if(
      kSignatures, [&](const Signature& signature) { return matches(head, signature); });
  if (found != kSignatures.end()) return found;
  return starts_like_vmdk_descriptor(head) ? &kVmdk : nullptr;
}

const Signature* signature_of_file(int fd) {
  const auto bytes_at = [fd](off_t at, std::size_t count) {
    std::string bytes(count, '\0');
    bytes.resize(std::max<ssize_t>(::pread(fd, bytes.data(), count, at), 0));
    return bytes;
  };
  const std::string head = bytes_at(0, kSignatureBytes);
  const Signature* first = signature_of(head);
  struct stat info{};
  if (first == &kTar || (first != nullptr && first->wrapping == Wrapping::disk) ||
      ::fstat(fd, &info) != 0) {
    return first;
  }
  // A fixed VHD and a DMG start with their data.
  const std::string last = bytes_at(info.st_size - off_t{block::kSectorBytes}, block::kSectorBytes);
  if (matches(last, kDmg)) return &kDmg;
  // A compressed stream may end in a VHD's footer as it is, but is not made of whole sectors.
  if (matches(last, kVhd) && info.st_size % off_t{block::kSectorBytes} == 0) return &kVhd;
  if (first != nullptr) return first;
  // A self-extracting zip starts with a program. libarchive looks this far back for its end.
  constexpr off_t kTailBytes = off_t{16} * 1024;
  const off_t tail_at = std::max<off_t>(info.st_size - kTailBytes, 0);
  if (ends_like_zip(bytes_at(tail_at, kTailBytes))) return &kZip;
  constexpr std::size_t kProgramBytes = std::size_t{512} * 1024;
  return is_program(head) ? archive_in_program(bytes_at(0, kProgramBytes)) : nullptr;
}

}  // namespace lamella::image
