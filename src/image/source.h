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
  archive,  // One of the next three, which only its members tell apart.
  tar,
  oci,
  docker_archive,
  qcow2,
  vmdk,
  vhdx,
};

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

// How a file starts that is not a raw disk image.
struct Signature {
  std::size_t at;
  std::string_view magic;
  std::string_view kind;
  // Raw if we cannot read it.
  Format format;
  std::string_view next_step;
};

// From a file's first sector. Null if it is nothing that we know.
const Signature* signature_of(std::string_view head);

}  // namespace lamella::image
