#include "library/regions.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <vector>

#include "os/error.h"
#include "os/files.h"

namespace lamella::library {
namespace {

// One mapping of /proc/self/maps or smaps.
struct Area {
  std::uintptr_t start = 0;
  std::uintptr_t end = 0;
  // Such as "rw-p".
  std::string_view permissions;
  // Only in smaps: two letters and a space each.
  std::string_view flags;
};

struct Hindrance {
  std::string_view flag;
  std::string_view why;
};

constexpr std::array kHindrances{
    Hindrance{" dc", "has MADV_DONTFORK; give it MADV_DOFORK"},
    Hindrance{" wf", "has MADV_WIPEONFORK; give it MADV_KEEPONFORK"},
    Hindrance{" um", "is filled through userfaultfd; fill all of it, and unregister it"},
};

std::vector<Area> areas_in(std::string_view text) {
  std::vector<Area> areas;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    const char* const last = line.end();
    Area area;
    const char* const dash = std::from_chars(line.begin(), last, area.start, 16).ptr;
    if (dash != last && *dash == '-') {
      std::from_chars(dash + 1, last, area.end, 16);
      area.permissions = line.substr(line.find(' ') + 1, 4);
      areas.push_back(area);
    } else if (line.starts_with("VmFlags:") && !areas.empty()) {
      areas.back().flags = line;
    }
  }
  return areas;
}

std::uintptr_t address_of(const iovec& region) {
  return reinterpret_cast<std::uintptr_t>(region.iov_base);
}

std::span<const Area> areas_under(std::span<const Area> areas, const iovec& region) {
  const std::uintptr_t start = address_of(region);
  return {std::ranges::upper_bound(areas, start, {}, &Area::end),
          std::ranges::lower_bound(areas, start + region.iov_len, {}, &Area::start)};
}

void require_whole_pages(const iovec& region) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  if (region.iov_len == 0 || (address_of(region) | region.iov_len) % page != 0 ||
      region.iov_len > UINTPTR_MAX - address_of(region)) {
    fail(ErrorCode::invalid, "the {} bytes at {:#x} are not whole pages; align them to {} bytes",
         region.iov_len, address_of(region), page);
  }
}

}  // namespace

void require_private(os::Buffers regions) {
  const std::string text = os::read_file("/proc/self/maps");
  const std::vector<Area> areas = areas_in(text);
  for (const iovec& region : regions) {
    require_whole_pages(region);
    std::uintptr_t reached = address_of(region);
    for (const Area& area : areas_under(areas, region)) {
      if (area.start > reached || !area.permissions.starts_with('r')) break;
      if (!area.permissions.ends_with('p')) {
        fail(ErrorCode::unsupported,
             "the memory at {:#x} is shared, which a fork does not freeze; map it with MAP_PRIVATE",
             reached);
      }
      reached = area.end;
    }
    if (reached < address_of(region) + region.iov_len) {
      fail(ErrorCode::invalid, "nothing readable is mapped at {:#x}; check the regions", reached);
    }
  }
}

bool holds_userfaultfd() {
  std::error_code ignored;
  return std::ranges::any_of(
      std::filesystem::directory_iterator{"/proc/self/fd", ignored}, [&](const auto& entry) {
        return std::filesystem::read_symlink(entry.path(), ignored) == "anon_inode:[userfaultfd]";
      });
}

void require_inherited(os::Buffers regions, pid_t child) {
  const std::string path = child != 0 ? fmt::format("/proc/{}/smaps", child) : "/proc/self/smaps";
  if (child != 0 && !os::Fd{::open(path.c_str(), O_RDONLY | O_CLOEXEC)}) return;
  const std::string text = os::read_file(path);
  const std::vector<Area> areas = areas_in(text);
  for (const iovec& region : regions) {
    for (const Area& area : areas_under(areas, region)) {
      for (const auto& [flag, why] : kHindrances) {
        if (area.flags.find(flag) == std::string_view::npos) continue;
        fail(ErrorCode::unsupported, "the memory at {:#x} {}, then freeze it again",
             std::max(area.start, address_of(region)), why);
      }
    }
  }
}

}  // namespace lamella::library
