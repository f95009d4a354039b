#include "image/source.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "block/device.h"
#include "os/error.h"
#include "os/printable.h"

namespace lamella::image {
namespace {

using namespace std::string_view_literals;

constexpr auto kFormatNames = std::to_array<std::string_view>(
    {"raw", "dir", "registry", "archive", "tar", "oci", "docker-archive", "qcow2", "vmdk", "vhdx"});

constexpr std::string_view kConvert = "convert it with `qemu-img convert -O raw` and import that";
constexpr std::string_view kUnpack = "unpack it and import the result";

// A tar starts with a file's name, which may look like any of the others.
constexpr auto kSignatures = std::to_array<Signature>({
    {257, "ustar", "a tar archive", Format::archive, kUnpack},
    {0, "QFI\xfb", "a qcow2 image", Format::qcow2, kConvert},
    {0, "KDMV", "a VMDK image", Format::vmdk, kConvert},
    {0, "# Disk DescriptorFile", "a VMDK image", Format::vmdk, kConvert},
    {0, "vhdxfile", "a VHDX image", Format::vhdx, kConvert},
    {0, "conectix", "a VHD image", Format::raw, kConvert},
    {64, "\x7f\x10\xda\xbe", "a VDI image", Format::raw, kConvert},
    {0, "PK\x03\x04", "a zip archive", Format::raw, kUnpack},
    {0, "\x1f\x8b\x08", "a gzip stream", Format::archive, kUnpack},
    {0, "\x28\xb5\x2f\xfd", "a zstd stream", Format::archive, kUnpack},
    {0, "\x50\x2a\x4d\x18", "a zstd stream", Format::archive, kUnpack},  // As pzstd starts one.
    {0, "\3757zXZ\0"sv, "an xz stream", Format::archive, kUnpack},
    {4, "1AY&SY", "a bzip2 stream", Format::archive, kUnpack},
    {0, "\x04\x22\x4d\x18", "an lz4 stream", Format::raw, kUnpack},
});

// Whatever cannot be read counts as raw, whose importer says what is wrong with it.
Format detect(const os::Path& path) {
  std::error_code ignored;
  if (is_directory(path, ignored)) {
    const bool is_layout =
        exists(path / "oci-layout", ignored) && exists(path / "index.json", ignored);
    return is_layout ? Format::oci : Format::directory;
  }
  if (!is_regular_file(path, ignored)) return Format::raw;
  const os::Fd fd{::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
  std::array<char, block::kSectorBytes> head{};
  if (!fd || ::pread(fd.get(), head.data(), head.size(), 0) < 0) return Format::raw;
  const Signature* signature = signature_of({head.data(), head.size()});
  return signature != nullptr ? signature->format : Format::raw;
}

bool is_any(Format format, std::initializer_list<Format> formats) {
  return std::ranges::find(formats, format) != formats.end();
}

bool can_be(const std::string& location, Format format) {
  using enum Format;
  if (location.starts_with(kRegistryScheme)) return format == registry;
  if (location == kStandardInput) return is_any(format, {archive, tar, oci, docker_archive});
  std::error_code ignored;
  if (!std::filesystem::exists(location, ignored)) return format != registry;
  if (std::filesystem::is_directory(location, ignored)) return is_any(format, {directory, oci});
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
         "'{}' is not an import format; choose raw, dir, tar, oci, docker-archive, qcow2, vmdk or "
         "vhdx",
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

const Signature* signature_of(std::string_view head) {
  const auto* found = std::ranges::find_if(kSignatures, [&](const Signature& signature) {
    return signature.at < head.size() && head.substr(signature.at).starts_with(signature.magic);
  });
  return found != kSignatures.end() ? found : nullptr;
}

}  // namespace lamella::image
