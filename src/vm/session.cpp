#include "vm/session.h"

#include <array>
#include <chrono>
#include <optional>

#include "os/error.h"
#include "vm/boot_failure.h"
#include "vm/channel.h"
#include "vm/streams.h"
#include "vm/terminal.h"

namespace lamella::vm {
namespace {

using Clock = std::chrono::steady_clock;

// Patience is counted in ticks that we were awake for, so that a suspended host is no failure.
constexpr std::chrono::milliseconds kTick{1000};
constexpr int kSilentTicks = 60;
constexpr int kSilentTicksAfterSignal = 10;
constexpr int kTicksWithoutDisk = 10;

constexpr int kSignalled = 128;
constexpr std::uint32_t kLargestStatus = 255;

enum class Stage : std::uint8_t { booting, running, unmounting, draining };

class Session {
 public:
  Session(Machine& machine, const GuestCommand& command, const os::Path& disk_socket)
      : machine_(machine),
        command_(command),
        disk_socket_(disk_socket),
        channel_(machine.port()),
        output_(channel_, Stream::output, os::duplicate(command.output)),
        error_(channel_, Stream::error, os::duplicate(command.error)) {}

  int run() {
    while (!abandoned_ && (!heard_everything() || has_backlog())) {
      if (channel_.closed() && !heard_everything()) fail_with_explanation();
      wait_and_pump();
      while (const auto frame = channel_.receive()) handle(*frame);
      if (Clock::now() >= next_tick_) tick();
    }
    for (const StreamReceiver* stream : {&output_, &error_}) {
      // A reader that has left is the command's business, which has had its SIGPIPE.
      if (stream->write_error() != EPIPE) {
        check(stream->write_error(), "cannot write the guest's output");
      }
    }
    return status_;
  }

 private:
  bool heard_everything() const {
    return stage_ == Stage::draining && output_.ended() && error_.ended();
  }

  bool has_backlog() const { return output_.has_backlog() || error_.has_backlog(); }

  void wait_and_pump() {
    std::array events{input_ ? input_->wanted() : pollfd{.fd = -1},
                      output_.wanted(),
                      error_.wanted(),
                      machine_.console().wanted(),
                      machine_.log().wanted(),
                      pollfd{.fd = signals_.fd(), .events = POLLIN},
                      channel_.wanted()};
    ::poll(events.data(), events.size(), kTick.count());
    if (input_ && events[0].revents != 0) input_->pump();
    // One at a time: both may be the same pipe, with room for only one write.
    if (events[2].revents != 0) {
      error_.pump();
    } else if (events[1].revents != 0) {
      output_.pump();
    }
    if (events[1].revents != 0 || events[2].revents != 0) silent_ticks_ = 0;
    if (events[3].revents != 0) machine_.console().pump();
    if (events[4].revents != 0) machine_.log().pump();
    if (events[5].revents != 0) {
      while (const auto number = signals_.next()) forward(*number);
    }
    if (events[6].revents != 0) channel_.transfer();
  }

  void handle(const Frame& frame) {
    if (stage_ != Stage::draining) silent_ticks_ = 0;
    if (frame.kind == FrameKind::failure) throw Error(ErrorCode::failed, printable(frame.payload));
    if (!input_) {
      expect(frame.kind == FrameKind::hello);
      launch(frame.number());
      return;
    }
    switch (frame.kind) {
      case FrameKind::data:
      case FrameKind::end:
        expect(frame.stream != Stream::input);
        (frame.stream == Stream::error ? error_ : output_).handle(frame);
        break;
      case FrameKind::credit:
      case FrameKind::refuse:
        expect(frame.stream == Stream::input);
        input_->handle(frame);
        break;
      case FrameKind::exited:
        expect(stage_ == Stage::running && frame.number() <= kLargestStatus);
        status_ = static_cast<int>(frame.number());
        stage_ = Stage::unmounting;
        break;
      case FrameKind::unmounted:
        expect(stage_ == Stage::unmounting);
        stage_ = Stage::draining;
        break;
      default:
        expect(frame.kind == FrameKind::heartbeat);
    }
  }

  static void expect(bool holds) {
    if (!holds) throw ProtocolError("an unexpected frame");
  }

  void launch(std::uint32_t version) {
    if (version != kProtocolVersion) {
      fail(ErrorCode::unsupported,
           "lamella-init speaks version {} and lamella version {}; build or install Lamella again",
           version, kProtocolVersion);
    }
    for (const auto& word : command_.arguments) channel_.send(FrameKind::argument, word);
    for (const auto& entry : command_.environment) channel_.send(FrameKind::variable, entry);
    if (!command_.user.empty()) channel_.send(FrameKind::user, command_.user);
    if (!command_.directory.empty()) channel_.send(FrameKind::directory, command_.directory);
    std::uint32_t flags = command_.network ? kStartNetwork : 0;
    if (is_interactive(command_)) {
      flags |= kStartTerminal | (::isatty(command_.error) != 0 ? kStartErrorsOnTerminal : 0);
      raw_terminal_.emplace(command_.input);
      channel_.send(FrameKind::window, window_of(command_.output));
    }
    channel_.send(FrameKind::start, flags);
    input_.emplace(channel_, Stream::input,
                   in_background_of(command_.input) ? os::Fd{} : os::duplicate(command_.input));
    stage_ = Stage::running;
  }

  void forward(int number) {
    if (number == SIGWINCH) {
      if (raw_terminal_) channel_.send(FrameKind::window, window_of(command_.output));
    } else if (stage_ == Stage::booting) {  // The guest has not touched its disk yet.
      status_ = kSignalled + number;
      abandoned_ = true;
    } else {
      channel_.send(FrameKind::signal, static_cast<std::uint32_t>(number));
      if (!signalled_) silent_ticks_ = 0;
      signalled_ = true;
    }
  }

  void tick() {
    next_tick_ = Clock::now() + kTick;
    ticks_without_disk_ = ::access(disk_socket_.c_str(), F_OK) == 0 ? 0 : ticks_without_disk_ + 1;
    if (ticks_without_disk_ > kTicksWithoutDisk && stage_ != Stage::draining) {
      fail(ErrorCode::failed,
           "the disk was detached under the guest; what it had not synced is lost");
    }

    // A large sync or a slow reader may take any time, unless the user asks us to stop.
    const bool reader_is_slow = stage_ == Stage::draining && has_backlog();
    if (!signalled_ && (stage_ == Stage::unmounting || reader_is_slow)) return;
    if (++silent_ticks_ <= (signalled_ ? kSilentTicksAfterSignal : kSilentTicks)) return;
    if (!reader_is_slow) fail_with_explanation();
    abandoned_ = true;
  }

  [[noreturn]] void fail_with_explanation() {
    throw Error(ErrorCode::failed, machine_.explain_failure(stage_ != Stage::booting));
  }

  Machine& machine_;
  const GuestCommand& command_;
  const os::Path& disk_socket_;
  SignalWatch signals_;
  std::optional<RawTerminal> raw_terminal_;
  Channel channel_;
  std::optional<StreamSender> input_;  // From the launch on.
  StreamReceiver output_;
  StreamReceiver error_;

  Stage stage_ = Stage::booting;
  int status_ = 0;
  bool signalled_ = false;
  bool abandoned_ = false;
  Clock::time_point next_tick_;
  int silent_ticks_ = 0;
  int ticks_without_disk_ = 0;
};

}  // namespace

bool is_interactive(const GuestCommand& command) {
  return ::isatty(command.input) != 0 && ::isatty(command.output) != 0 &&
         !in_background_of(command.input);
}

int run_session(Machine& machine, const GuestCommand& command, const os::Path& disk_socket) {
  try {
    return Session{machine, command, disk_socket}.run();
  } catch (const ProtocolError& error) {
    fail(ErrorCode::failed,
         "the guest broke the protocol with {}, and was stopped; what it had not synced is lost",
         error.what());
  }
}

}  // namespace lamella::vm
