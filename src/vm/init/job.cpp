#include "vm/init/job.h"

#include <csignal>

namespace lamella::vm::init {

Job::Job(FrameSink& host, JobId id, bool is_last, Child child)
    : host_(host),
      id_(id),
      is_last_(is_last),
      pid_(child.pid),
      terminal_(::isatty(child.output.get()) != 0 ? ::dup(child.output.get()) : -1),
      input_(*this, Stream::input, std::move(child.input)),
      output_(*this, Stream::output, std::move(child.output)),
      error_(*this, Stream::error, std::move(child.error)) {}

void Job::put(Frame frame) {
  frame.job = id_;
  if (id_ != kMachineJob) host_.put(std::move(frame));
}

void Job::handle(const Frame& frame) {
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
      if (!exited_) signal_group(pid_, static_cast<int>(frame.number()));
      break;
    default:
      expect_frame(frame.kind == FrameKind::hang_up);
      if (!exited_) signal_group(pid_, SIGHUP);
      hung_up_ = true;
  }
}

Job::Events Job::wanted(bool may_send) const {
  constexpr pollfd kNothing{.fd = -1};
  return {input_.wanted(), may_send ? output_.wanted() : kNothing,
          may_send ? error_.wanted() : kNothing};
}

void Job::pump(std::span<const pollfd> events) {
  if (events[0].revents != 0) input_.pump();
  if (events[1].revents != 0) output_.pump();
  if (events[2].revents != 0) error_.pump();
}

void Job::orphan() {
  id_ = kMachineJob;
  is_last_ = false;
  if (!input_.ended()) input_.handle({FrameKind::end});
}

bool Job::note_death(pid_t pid, int status) {
  if (exited_ || pid != pid_) return false;
  exited_ = true;
  send(FrameKind::exited, static_cast<std::uint32_t>(status));
  return true;
}

void Job::give_up() { note_death(pid_, 128 + SIGKILL); }

void Job::note_synced() {
  syncer = -1;
  if (!std::exchange(synced_, true)) send(FrameKind::synced);
}

bool Job::wind_up() {
  for (StreamSender* stream : {&output_, &error_}) {
    if (synced_) stream->drain();
    if (id_ == kMachineJob) stream->credit_all();
  }
  const bool done = hung_up_ || (synced_ && output_.ended() && error_.ended());
  if (done) send(FrameKind::finished);
  return done;
}

}  // namespace lamella::vm::init
