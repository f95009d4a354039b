#pragma once
#include <sys/types.h>

#include <string>
#include <vector>

namespace lamella::vm::init {

struct Account {
  uid_t uid = 0;
  gid_t gid = 0;
  std::vector<gid_t> groups;
  std::string home = "/";
};

// Looks USER[:GROUP] up in the guest's /etc/passwd and /etc/group. Each is a name, or a number that
// need not be listed there. Throws std::runtime_error.
Account find_account(const std::string& spelled, const std::string& option = "--user");

}  // namespace lamella::vm::init
