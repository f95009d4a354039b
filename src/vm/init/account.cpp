// A static program has no name service, so this reads the two files itself.
#include "vm/init/account.h"

#include <grp.h>
#include <pwd.h>

#include <charconv>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <stdexcept>

namespace lamella::vm::init {
namespace {

std::optional<std::uint32_t> number_in(const std::string& text) {
  std::uint32_t number = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, number);
  return parsed.ec == std::errc{} && parsed.ptr == end ? std::optional{number} : std::nullopt;
}

template <typename Record, typename Visit>
void for_each_record(const char* path, Record* (*read)(FILE*), Visit visit) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file{std::fopen(path, "re"), std::fclose};
  if (!file) return;
  while (const Record* record = read(file.get())) visit(*record);
}

gid_t find_group(const std::string& name, const std::string& option) {
  std::optional<gid_t> gid = number_in(name);
  for_each_record("/etc/group", ::fgetgrent, [&](const group& one) {
    if (!gid && name == one.gr_name) gid = one.gr_gid;
  });
  if (!gid)
    throw std::runtime_error("the guest has no group '" + name + "'; choose another " + option);
  return *gid;
}

}  // namespace

Account find_account(const std::string& spelled, const std::string& option) {
  const std::size_t colon = spelled.find(':');
  const std::string user = spelled.substr(0, colon);
  const auto uid = user.empty() || user == "root" ? 0 : number_in(user);
  Account account{.uid = uid.value_or(0)};
  std::string name;
  for_each_record("/etc/passwd", ::fgetpwent, [&](const passwd& one) {
    if (!name.empty() || (uid ? one.pw_uid != *uid : user != one.pw_name)) return;
    name = one.pw_name;
    account = {one.pw_uid, one.pw_gid, {}, one.pw_dir != nullptr ? one.pw_dir : "/"};
  });
  if (name.empty() && !uid) {
    throw std::runtime_error("the guest has no user '" + user + "'; choose another with " + option);
  }
  // As in a container, naming a group leaves out the user's others.
  if (colon != std::string::npos && colon + 1 < spelled.size()) {
    account.gid = find_group(spelled.substr(colon + 1), option);
  } else if (!name.empty()) {
    for_each_record("/etc/group", ::fgetgrent, [&](const group& one) {
      for (char** member = one.gr_mem; *member != nullptr; ++member) {
        if (name == *member) account.groups.push_back(one.gr_gid);
      }
    });
  }
  account.groups.push_back(account.gid);
  return account;
}

}  // namespace lamella::vm::init
