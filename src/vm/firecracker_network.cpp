#include "vm/firecracker_network.h"

#include <poll.h>
#include <unistd.h>

#include <csignal>

#include "os/error.h"
#include "vm/machine.h"

namespace lamella::vm {
namespace {

constexpr const char* kUplinkTap = "uplink";
constexpr int kSlirpPatienceMilliseconds = 60'000;

std::string network_program(const std::string& name, const char* package) {
  const auto path = os::find_program(name);
  if (!path) {
    fail(ErrorCode::unsupported,
         "a network for Firecracker takes {}; install the package {}, or pass --net none", name,
         package);
  }
  return std::filesystem::absolute(*path);
}

}  // namespace

void require_user_network() {
  network_program("slirp4netns", "slirp4netns");
  in_own_network({});
  if (::access("/dev/net/tun", R_OK | W_OK) != 0) {
    fail(ErrorCode::unsupported,
         "a network for Firecracker takes /dev/net/tun; give it mode 0666, or pass --net none");
  }
}

std::vector<std::string> in_own_network(const std::vector<std::string>& words) {
  const std::string script = fmt::format(
      "printf '%s\\n' 'link add join up type bridge'"
      " 'tuntap add {0} mode tap' 'link set {0} master join up'"
      " 'tuntap add {1} mode tap' 'link set {1} master join up' | \"$0\" -batch - && exec \"$@\"",
      kGuestTap, kUplinkTap);
  std::vector<std::string> command{network_program("unshare", "util-linux"), "--net"};
  if (::geteuid() != 0) command.emplace_back("--map-root-user");
  command.insert(command.end(), {"/bin/sh", "-c", script, network_program("ip", "iproute2")});
  command.insert(command.end(), words.begin(), words.end());
  return command;
}

UserNetwork::UserNetwork(pid_t inside) {
  SocketPair ready = make_socket_pair();
  slirp_ = os::Process::spawn({
      .arguments = {network_program("slirp4netns", "slirp4netns"), "--ready-fd=3",
                    "--enable-seccomp", std::to_string(inside), kUplinkTap},
      .descriptors = {-1, -1, -1, ready.theirs.get()},
      .directory = "/",
      .environment = std::vector<std::string>{},
      .own_session = true,
      .dies_with_parent = true,
  });
  ready.theirs = {};
  pollfd event{.fd = ready.ours.get(), .events = POLLIN};
  TEMP_FAILURE_RETRY(::poll(&event, 1, kSlirpPatienceMilliseconds));
  if (char sign = 0; ::read(ready.ours.get(), &sign, 1) != 1) {
    slirp_->signal(SIGKILL);
    fail(ErrorCode::failed,
         "slirp4netns ended with status {} before it served the guest; pass --net none",
         slirp_->wait());
  }
}

UserNetwork::~UserNetwork() {
  slirp_->signal(SIGKILL);
  slirp_->wait();
}

}  // namespace lamella::vm
