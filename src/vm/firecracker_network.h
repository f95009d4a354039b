// `--net user` for Firecracker, which knows only tap devices. It runs in a network namespace of its
// own, where a bridge joins its tap to that of slirp4netns. That gives the addresses of QEMU's user
// network, needs no root, and lets every clone keep the tap's name.
#pragma once
#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "os/process.h"

namespace lamella::vm {

inline constexpr const char* kGuestTap = "guest";

// Throws ErrorCode::unsupported if this host lacks something.
void require_user_network();

// A command that makes the namespace and then becomes `words`.
std::vector<std::string> in_own_network(const std::vector<std::string>& words);

// The way out of such a namespace. It ends when this goes, or when the process does.
class UserNetwork {
 public:
  // For a process that has become its `words`. Throws Error.
  explicit UserNetwork(pid_t inside);
  UserNetwork(const UserNetwork&) = delete;
  UserNetwork& operator=(const UserNetwork&) = delete;
  ~UserNetwork();

 private:
  std::optional<os::Process> slirp_;
};

}  // namespace lamella::vm
