#include "os/mount_table.h"

#include <fmt/core.h>

#include <array>
#include <climits>
#include <sstream>

#include "os/error.h"

namespace lamella::os {
namespace {

// As the kernel spells it in the table.
std::string escaped(const std::string& path) {
  std::string text;
  for (const char letter : path) {
    const bool special = letter == ' ' || letter == '\t' || letter == '\n' || letter == '\\';
    text += special ? fmt::format("\\{:03o}", int{letter}) : std::string{letter};
  }
  return text;
}

}  // namespace

std::optional<MountEntry> mount_at(const Path& path) {
  const std::string wanted = escaped(path);
  std::optional<MountEntry> found;
  std::istringstream table{read_file("/proc/self/mounts")};
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields{line};
    MountEntry entry;
    std::string point;
    for (std::string* field : {&entry.source, &point, &entry.type}) {
      std::getline(fields, *field, ' ');
    }
    if (point == wanted) found = std::move(entry);
  }
  return found;
}

Path resolved_mount_point(const Path& path) {
  constexpr int kMostLinks = 40;
  Path point = path;
  for (int links = 0; links < kMostLinks; ++links) {
    while (point.has_relative_path() && (!point.has_filename() || point.filename() == ".")) {
      point = point.parent_path();
    }
    if (point.filename() == "..") return resolved(point);
    point = resolved(point.parent_path()) / point.filename();
    std::array<char, PATH_MAX + 1> target{};
    if (::readlink(point.c_str(), target.data(), PATH_MAX) < 0) return point;
    point = point.parent_path() / target.data();
  }
  throw system_failure(ELOOP, "cannot use " + path.native());
}

}  // namespace lamella::os
