#include "os/ownership.h"

#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstdint>
#include <vector>

#include "os/error.h"
#include "os/files.h"

namespace lamella::os {
namespace {

// To chown it means "as it is".
constexpr std::uint32_t kNoId = UINT32_MAX;
constexpr mode_t kPermissionBits = 0777;

std::optional<std::uint32_t> whole_number(std::string_view text, int base) {
  std::uint32_t number = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.begin(), end, number, base);
  if (parsed.ec != std::errc{} || parsed.ptr != end || number == kNoId) return std::nullopt;
  return number;
}

template <typename Entry, typename Find>
std::uint32_t id_named(const std::string& name, const char* kind, Find find,
                       std::uint32_t Entry::* id) {
  if (const auto number = whole_number(name, 10)) return *number;
  Entry entry{};
  Entry* found = nullptr;
  std::vector<char> strings(std::size_t{1} << 20U);  // A group's entry lists all its members.
  find(name.c_str(), &entry, strings.data(), strings.size(), &found);
  if (found == nullptr) {
    fail(ErrorCode::invalid, "there is no {} '{}'; write USER[:GROUP], by name or number", kind,
         name);
  }
  return entry.*id;
}

}  // namespace

Ownership parse_ownership(const std::optional<std::string>& owner,
                          const std::optional<std::string>& mode) {
  Ownership ownership;
  if (owner) {
    const std::size_t colon = owner->find(':');
    if (colon != 0) {
      ownership.user = id_named(owner->substr(0, colon), "user", ::getpwnam_r, &passwd::pw_uid);
    }
    if (colon != std::string::npos) {
      ownership.group = id_named(owner->substr(colon + 1), "group", ::getgrnam_r, &group::gr_gid);
    }
  }
  if (mode) {
    ownership.mode = whole_number(*mode, 8);
    if (ownership.mode.value_or(kNoId) > kPermissionBits) {
      fail(ErrorCode::invalid, "'{}' is not a mode; give an octal one up to 777, such as 660",
           *mode);
    }
  }
  return ownership;
}

void check_ownership(const Ownership& ownership) {
  if (::geteuid() == 0) return;
  const bool other_user = ownership.user && ownership.user != ::geteuid();
  const bool other_group =
      ownership.group && ownership.group != ::getegid() && ::group_member(*ownership.group) == 0;
  if (other_user || other_group) {
    fail(ErrorCode::unsupported,
         "only root can give a file to another user, or to a group that it is not in; run the "
         "daemon as root, or use --mode");
  }
}

void give_file(int fd, const Ownership& ownership, const std::string& name) {
  if (::fchownat(fd, "", ownership.user.value_or(kNoId), ownership.group.value_or(kNoId),
                 AT_EMPTY_PATH) != 0) {
    fail_errno("cannot change the owner of {}", name);
  }
  if (ownership.mode &&
      ::chmod(fmt::format("/proc/self/fd/{}", fd).c_str(), *ownership.mode) != 0) {
    fail_errno("cannot change the mode of {}", name);
  }
}

void give_socket(const Path& path, const Ownership& ownership) {
  if (!ownership.any()) return;
  const Fd socket = open_file(path, O_PATH | O_NOFOLLOW);
  struct stat info{};
  if (::fstat(socket.get(), &info) != 0 || !S_ISSOCK(info.st_mode) || info.st_nlink != 1 ||
      info.st_uid != ::geteuid()) {
    fail(ErrorCode::busy, "something has replaced the socket {}; choose another path",
         path.native());
  }
  give_file(socket.get(), ownership, path.native());
}

}  // namespace lamella::os
