#include "vm/run.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "os/error.h"
#include "os/size_text.h"
#include "vm/accelerator.h"
#include "vm/initramfs.h"
#include "vm/qemu.h"
#include "vm/session.h"

namespace lamella::vm {
namespace {

// With less, Debian's kernel dies before it has a console to complain on.
constexpr std::uint64_t kLeastMemory = std::uint64_t{128} << 20U;
// The disk has one queue for each.
constexpr unsigned kMostCpus = 64;

GuestCommand command_for(const RunOptions& options) {
  GuestCommand command{.arguments = options.command,
                       .user = options.user,
                       .directory = options.directory,
                       .network = options.network};
  std::vector<std::string> variables = options.variables;
  if (is_interactive(command)) variables.insert(variables.begin(), {"TERM=xterm", "TERM"});
  command.environment = guest_environment(variables);
  const auto sets_home = [](const std::string& one) {
    return one == "HOME" || one.starts_with("HOME=");
  };
  if (!options.user.empty() && std::ranges::none_of(variables, sets_home)) {
    std::erase_if(command.environment, sets_home);
  }
  return command;
}

}  // namespace

std::vector<std::string> guest_environment(const std::vector<std::string>& variables) {
  std::map<std::string, std::string> values{
      {"PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, {"HOME", "/root"}};
  for (const std::string& variable : variables) {
    const std::size_t equals = variable.find('=');
    const std::string name = variable.substr(0, equals);
    if (name.empty()) {
      fail(ErrorCode::invalid, "a variable has no name; write --env NAME=VALUE or --env NAME");
    }
    if (equals != std::string::npos) {
      values[name] = variable.substr(equals + 1);
    } else if (const char* ours = std::getenv(name.c_str())) {
      values[name] = ours;
    }
  }
  std::vector<std::string> environment;
  environment.reserve(values.size());
  for (const auto& [name, value] : values) environment.push_back(fmt::format("{}={}", name, value));
  return environment;
}

void check_options(const RunOptions& options) {
  if (options.memory_bytes < kLeastMemory) {
    fail(ErrorCode::invalid, "{} of memory is too little to boot; give --memory {} or more",
         format_size(options.memory_bytes), format_size(kLeastMemory));
  }
  if (options.cpus < 1 || options.cpus > kMostCpus) {
    fail(ErrorCode::invalid, "a guest cannot have {} CPUs; give --cpus 1 to {}", options.cpus,
         kMostCpus);
  }
  guest_environment(options.variables);
}

int run_guest(const RunOptions& options, const os::Path& disk_socket, const Notice& notice) {
  check_options(options);
  const Qemu qemu = find_qemu();
  const Kernel kernel = options.kernel ? kernel_at(*options.kernel) : default_kernel(notice);
  const os::Fd initramfs = initramfs_file(kernel);
  const MachineSpec spec{.kernel = kernel.image,
                         .initramfs = initramfs.get(),
                         .disk_socket = std::filesystem::absolute(disk_socket),
                         .memory_bytes = options.memory_bytes,
                         .cpus = options.cpus,
                         .network = options.network,
                         .accelerator = choose_accelerator(qemu, kernel, initramfs.get(), notice)};
  Machine machine = start_qemu(qemu, spec);
  return run_session(machine, command_for(options), spec.disk_socket);
}

}  // namespace lamella::vm
