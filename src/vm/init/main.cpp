// lamella-init: the first process of a guest that `lamella run` boots. See vm/protocol.h.
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <termios.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>

#include "vm/channel.h"
#include "vm/init/child.h"
#include "vm/init/devices.h"
#include "vm/init/root.h"
#include "vm/init/system.h"
#include "vm/streams.h"

namespace lamella::vm::init {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kHeartbeat{1000};

os::Fd watch_children() {
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGCHLD);
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  return os::Fd{must(::signalfd(-1, &signals, SFD_NONBLOCK), "watch its processes")};
}

void exchange_frames(Channel& channel) {
  channel.transfer();
  if (channel.closed()) throw std::runtime_error("the host has gone");
}

// Connects a running command to the host.
class Supervisor {
 public:
  Supervisor(Channel& channel, Root& root, os::Fd deaths, Child child)
      : channel_(channel),
        root_(root),
        deaths_(std::move(deaths)),
        pid_(child.pid),
        terminal_(::isatty(child.output.get()) != 0 ? ::dup(child.output.get()) : -1),
        input_(channel, Stream::input, std::move(child.input)),
        output_(channel, Stream::output, std::move(child.output)),
        error_(channel, Stream::error, std::move(child.error)) {}

  // The host stops the machine when it has heard all that it needs.
  [[noreturn]] void run() {
    for (;;) {
      while (const auto frame = channel_.receive()) handle(*frame);
      if (finished_) {
        output_.drain();
        error_.drain();
      }
      if (Clock::now() >= next_heartbeat_) {
        channel_.send(FrameKind::heartbeat);
        next_heartbeat_ = Clock::now() + kHeartbeat;
      }
      wait_and_pump();
    }
  }

 private:
  void wait_and_pump() {
    std::array events{input_.wanted(), output_.wanted(), error_.wanted(),
                      pollfd{.fd = deaths_.get(), .events = POLLIN}, channel_.wanted()};
    ::poll(events.data(), events.size(), kHeartbeat.count());
    if (events[0].revents != 0) input_.pump();
    if (events[1].revents != 0) output_.pump();
    if (events[2].revents != 0) error_.pump();
    if (events[3].revents != 0) note_deaths();
    exchange_frames(channel_);
  }

  void handle(const Frame& frame) {
    switch (frame.kind) {
      case FrameKind::data:
      case FrameKind::end:
        input_.handle(frame);
        break;
      case FrameKind::credit:
      case FrameKind::refuse:
        (frame.stream == Stream::error ? error_ : output_).handle(frame);
        break;
      case FrameKind::window:
        set_window(terminal_.get(), frame.number());
        break;
      case FrameKind::signal:
        if (!finished_) signal_group(pid_, static_cast<int>(frame.number()));
        break;
      default:
        throw ProtocolError("the host sent an unexpected frame");
    }
  }

  void note_deaths() {
    signalfd_siginfo ignored{};
    if (::read(deaths_.get(), &ignored, sizeof ignored) < 0) return;
    if (const auto status = reap(pid_)) finish(*status);
  }

  // The disk comes before the last output, which may have to wait for a slow reader.
  void finish(int status) {
    channel_.send(FrameKind::exited, static_cast<std::uint32_t>(status));
    channel_.flush();
    root_.thaw();
    kill_leftovers();
    root_.unmount();
    channel_.send(FrameKind::unmounted);
    finished_ = true;
  }

  Channel& channel_;
  Root& root_;
  os::Fd deaths_;
  pid_t pid_;
  os::Fd terminal_;
  StreamReceiver input_;
  StreamSender output_;
  StreamSender error_;
  Clock::time_point next_heartbeat_;
  bool finished_ = false;
};

Launch receive_launch(Channel& channel) {
  Launch launch;
  for (;;) {
    while (const auto frame = channel.receive()) {
      if (frame->kind == FrameKind::argument) launch.arguments.push_back(frame->payload);
      if (frame->kind == FrameKind::variable) launch.environment.push_back(frame->payload);
      if (frame->kind == FrameKind::user) launch.user = frame->payload;
      if (frame->kind == FrameKind::directory) launch.directory = frame->payload;
      if (frame->kind == FrameKind::window) launch.window = frame->number();
      if (frame->kind == FrameKind::start) {
        launch.flags = frame->number();
        return launch;
      }
    }
    pollfd event = channel.wanted();
    ::poll(&event, 1, -1);
    exchange_frames(channel);
  }
}

void prepare_process() {
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGPIPE);
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  // Heartbeats must get through however busy the command is.
  ::setpriority(PRIO_PROCESS, 0, -20);
  ::umask(022);
  constexpr std::string_view kHostName = "lamella";
  must(::sethostname(kHostName.data(), kHostName.size()), "set its name");
  must(::mount("devtmpfs", "/dev", "devtmpfs", 0, nullptr), "mount /dev");
  must(::mount("proc", "/proc", "proc", 0, nullptr), "mount /proc");
}

[[noreturn]] void serve(Channel& channel) {
  channel.send(FrameKind::hello, kProtocolVersion);
  const Launch launch = receive_launch(channel);
  const bool has_network = (launch.flags & kStartNetwork) != 0;
  start_loopback();
  if (has_network) start_user_network();
  Root root;
  try {
    root.enter();
    if (has_network) root.name_resolver("10.0.2.3");
    os::Fd deaths = watch_children();
    Supervisor{channel, root, std::move(deaths), start_child(launch)}.run();
  } catch (const std::exception&) {
    ::sync();
    throw;
  }
}

void boot() {
  prepare_process();
  load_driver("base");
  const os::Fd port = open_port();
  Channel channel{port.get()};
  try {
    serve(channel);
  } catch (const std::exception& error) {
    channel.send(FrameKind::failure, error.what());
    channel.flush();
    ::sleep(5);  // The host stops the machine once it has the frame. Closing the port may drop it.
    throw;
  }
}

}  // namespace
}  // namespace lamella::vm::init

int main() {
  // Anywhere else it would mount over the host's directories and kill its processes.
  if (::getpid() != 1) {
    std::fputs("lamella-init runs only inside a guest; use lamella run\n", stderr);
    return 2;
  }
  try {
    lamella::vm::init::boot();
  } catch (const std::exception& error) {
    constexpr std::string_view kPrefix = lamella::vm::kConsolePrefix;
    std::fprintf(stderr, "%.*s%s\n", static_cast<int>(kPrefix.size()), kPrefix.data(),
                 error.what());
    ::tcdrain(STDERR_FILENO);
  }
  return ::reboot(RB_AUTOBOOT);
}
