// What to import, and how its format is told. This much is known to the daemon, which leaves all
// but raw images and directories to lamella-import.
#pragma once
#include <cstdint>
#include <string>
#include <string_view>

#include "os/files.h"

namespace lamella::image {

inline constexpr std::string_view kRegistryScheme = "docker://";
inline constexpr std::string_view kStandardInput = "-";

enum class Format : std::uint8_t {
  raw,
  directory,
  registry,
  archive,  // One of the next four, which only unpacking it tells apart.
  tar,
  oci,
  docker_archive,
  disk,  // A disk image of any format, which may be compressed or in an archive.
  // qemu-img reads the rest.
  qcow2,
  vmdk,
  vhdx,
  vhd,
  vdi,
  qcow,
  qed,
  parallels,
  dmg,
  bochs,
  cloop,
};

inline bool is_foreign_disk(Format format) { return format > Format::disk; }

std::string_view name_of(Format format);
// Throws ErrorCode::invalid.
Format format_named(std::string_view name);

struct Source {
  // An absolute path, docker://NAME, or kStandardInput.
  std::string location;
  // These three are empty unless the user chose.
  std::string format;
  std::string platform;
  std::string tag;
  bool plain_http = false;
  bool allow_backing = false;
};

// The chosen format, or else what the content says. Refuses choices that do not go together.
Format format_of(const Source& source);

// `text` holds no content to import, though it may describe some or stand in its place.
enum class Wrapping : std::uint8_t { compression, tar, other_archive, disk, text };

// How a file starts that is not a raw disk image.
struct Signature {
  std::size_t at;
  std::string_view magic;
  std::string_view kind;
  Wrapping wrapping;
  Format format = Format::archive;
};

// An ISO image is both a disk and an archive.
inline constexpr std::string_view kIsoMagic = "CD001";

// One for Windows or Linux, which may be a self-extracting archive.
bool is_program(std::string_view head);
// From a file's first bytes, of which all but an ISO image need only a sector. Null if it is
// nothing that we know.
const Signature* signature_of(std::string_view head);
// The same for a file, whose end counts too. Null if it cannot be read.
const Signature* signature_of_file(int fd);

}  // namespace lamella::image
