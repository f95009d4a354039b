#include "vm/qemu.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <sstream>
#include <thread>

#include "os/error.h"
#include "os/tool.h"

namespace lamella::vm {
namespace {

constexpr const char* kProgram = "qemu-system-x86_64";

// QEMU gets everything but the disk as a descriptor, so that a run makes no files.
constexpr int kPortFd = 3;
constexpr int kConsoleFd = 4;
constexpr int kInitramfsFd = 5;

std::string escape_commas(std::string_view text) {
  std::string escaped;
  for (const char letter : text) escaped.append(letter == ',' ? 2 : 1, letter);
  return escaped;
}

// Under TCG the guest reads the host's cycle counter. Its own calibration of that fails on a busy
// host, and the boot then hangs, so we tell it the rate and to trust it.
std::string cycle_rate_option() {
#ifdef __x86_64__
  using Clock = std::chrono::steady_clock;
  struct Sample {
    Clock::time_point time;
    std::uint64_t cycles;
  };
  const auto sample = [] {
    for (int tries = 0;; ++tries) {  // Again if we were preempted between the two readings.
      const Sample taken{Clock::now(), __builtin_ia32_rdtsc()};
      if (Clock::now() - taken.time < std::chrono::microseconds{5} || tries == 100) return taken;
    }
  };
  const Sample first = sample();
  std::this_thread::sleep_for(std::chrono::milliseconds{10});
  const Sample second = sample();
  const std::chrono::duration<double, std::milli> elapsed = second.time - first.time;
  return fmt::format(" tsc=reliable tsc_early_khz={:.0f}",
                     static_cast<double>(second.cycles - first.cycles) / elapsed.count());
#else
  return {};
#endif
}

std::string kernel_command_line(Accelerator accelerator) {
  // A panic or a reboot resets the machine at once, which ends QEMU.
  std::string line = "console=ttyS0 quiet panic=-1 reboot=t no_timer_check";
  if (accelerator == Accelerator::tcg) line += cycle_rate_option();
  return line;
}

struct SocketPair {
  os::Fd ours;
  os::Fd theirs;
};

SocketPair make_socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot create a socket");
  }
  ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return {os::Fd{ends[0]}, os::Fd{ends[1]}};
}

}  // namespace

std::optional<QemuVersion> parse_qemu_version(std::string_view text) {
  constexpr std::string_view kMarker = "version ";
  const std::size_t at = text.find(kMarker);
  if (at == std::string_view::npos) return std::nullopt;
  std::istringstream numbers{std::string{text.substr(at + kMarker.size())}};
  QemuVersion version;
  char dot = 0;
  if (!(numbers >> version.major >> dot >> version.minor) || dot != '.') return std::nullopt;
  return version;
}

Qemu find_qemu() {
  const auto found = os::find_program(kProgram);
  if (!found) {
    fail(ErrorCode::unsupported, "{} is not on PATH; install the package qemu-system-x86",
         kProgram);
  }
  const os::Path program = std::filesystem::absolute(*found);
  const auto version =
      parse_qemu_version(os::run_tool({.arguments = {program, "--version"}}).output);
  if (!version) {
    fail(ErrorCode::unsupported, "{} does not tell its version; install qemu-system-x86 again",
         program.native());
  }
  return {program, *version};
}

std::vector<std::string> missing_parts(const Qemu& qemu) {
  const auto list = [&qemu](const char* option) {
    return os::run_tool({.arguments = {qemu.program, option, "help"}}).output;
  };
  std::vector<std::string> missing;
  if (list("-machine").find("microvm") == std::string::npos) missing.emplace_back("microvm");
  const std::string devices = list("-device");
  for (const char* device :
       {"vhost-user-blk", "virtio-serial-device", "virtserialport", "virtio-net-device"}) {
    if (devices.find(fmt::format("\"{}\"", device)) == std::string::npos) {
      missing.emplace_back(device);
    }
  }
  return missing;
}

std::vector<std::string> qemu_arguments(const Qemu& qemu, const MachineSpec& spec) {
  std::vector<std::string> words{qemu.program, "-nodefaults", "-no-user-config", "-no-reboot"};
  const auto add = [&words](const char* option, std::string value) {
    words.emplace_back(option);
    words.push_back(std::move(value));
  };
  const bool kvm = spec.accelerator == Accelerator::kvm;
  const std::uint64_t mebibytes = spec.memory_bytes >> 20U;
  add("-display", "none");
  add("-sandbox", "on");
  add("-accel", kvm ? "kvm" : "tcg");
  add("-cpu", kvm ? "host" : "max");
  add("-smp", std::to_string(spec.cpus));
  add("-m", fmt::format("{}M", mebibytes));
  // The disk's server reads and writes the guest's memory, so that must be shared.
  add("-object", fmt::format("memory-backend-memfd,id=ram,size={}M,share=on", mebibytes));
  add("-machine", "microvm,memory-backend=ram,rtc=on");
  add("-global", "virtio-mmio.force-legacy=false");
  add("-kernel", spec.kernel);
  add("-initrd", fmt::format("/proc/self/fd/{}", kInitramfsFd));
  add("-append", kernel_command_line(spec.accelerator));
  add("-chardev", fmt::format("socket,id=console,fd={}", kConsoleFd));
  add("-serial", "chardev:console");
  add("-chardev", fmt::format("socket,id=port,fd={}", kPortFd));
  add("-device", "virtio-serial-device,max_ports=2");
  add("-device", "virtserialport,chardev=port");
  if (!spec.disk_socket.empty()) {
    const char* reconnect = qemu.version >= QemuVersion{9, 2} ? "reconnect-ms=100" : "reconnect=1";
    add("-chardev", fmt::format("socket,id=disk,path={},{}",
                                escape_commas(spec.disk_socket.filename().native()), reconnect));
    add("-device", fmt::format("vhost-user-blk,chardev=disk,num-queues={}", spec.cpus));
  }
  if (spec.network) {
    add("-netdev", "user,id=net,ipv6=off");
    add("-device", "virtio-net-device,netdev=net");
  }
  return words;
}

Machine start_qemu(const Qemu& qemu, const MachineSpec& spec) {
  SocketPair port = make_socket_pair();
  SocketPair console = make_socket_pair();
  SocketPair log = make_socket_pair();
  os::Process process = os::Process::spawn({
      .arguments = qemu_arguments(qemu, spec),
      .descriptors = {-1, log.theirs.get(), log.theirs.get(), port.theirs.get(),
                      console.theirs.get(), spec.initramfs},
      // The socket's whole path may be longer than an address can hold.
      .directory = spec.disk_socket.parent_path(),
      .own_session = true,
      .dies_with_parent = true,
  });
  return {std::move(process), std::move(port.ours), std::move(console.ours), std::move(log.ours)};
}

}  // namespace lamella::vm
