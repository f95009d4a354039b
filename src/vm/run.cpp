#include "vm/run.h"

#include <cstdlib>
#include <map>

#include "os/error.h"
#include "os/process.h"
#include "os/size_text.h"
#include "vm/accelerator.h"
#include "vm/initramfs.h"
#include "vm/tool.h"

namespace lamella::vm {
namespace {

// With less, Debian's kernel dies before it has a console to complain on.
constexpr std::uint64_t kLeastMemory = std::uint64_t{128} << 20U;
// The disk has one queue for each.
constexpr unsigned kMostCpus = 64;

void check_limits(const RunOptions& options) {
  if (options.memory_bytes < kLeastMemory) {
    fail(ErrorCode::invalid, "{} of memory is too little to boot; give --memory {} or more",
         format_size(options.memory_bytes), format_size(kLeastMemory));
  }
  if (options.cpus < 1 || options.cpus > kMostCpus) {
    fail(ErrorCode::invalid, "a guest cannot have {} CPUs; give --cpus 1 to {}", options.cpus,
         kMostCpus);
  }
}

GuestCommand command_for(const RunOptions& options) {
  GuestCommand command{.arguments = options.command, .network = options.network};
  std::vector<std::string> variables = options.variables;
  if (is_interactive(command)) variables.insert(variables.begin(), {"TERM=xterm", "TERM"});
  command.environment = guest_environment(variables);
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

Runner::Runner(const RunOptions& options, const Notice& notice) : command_(command_for(options)) {
  check_limits(options);
  qemu_ = find_qemu();
  const std::string init = os::read_file(os::companion_program("lamella-init"));
  const Kernel kernel = options.kernel.empty() ? default_kernel(notice) : kernel_at(options.kernel);
  initramfs_ = memory_file(make_initramfs(init, kernel));
  spec_ = {.kernel = kernel.image,
           .initramfs = initramfs_.get(),
           .memory_bytes = options.memory_bytes,
           .cpus = options.cpus,
           .network = options.network,
           .accelerator = choose_accelerator(qemu_, kernel, initramfs_.get(), notice)};
}

int Runner::run(const os::Path& disk_socket) const {
  MachineSpec spec = spec_;
  spec.disk_socket = std::filesystem::absolute(disk_socket);
  Machine machine = start_qemu(qemu_, spec);
  return run_session(machine, command_, spec.disk_socket);
}

}  // namespace lamella::vm
