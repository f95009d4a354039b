// The host's side of the protocol, against a guest that is only a script of bytes.
#include "vm/session.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <thread>

#include "os/error.h"
#include "os/tool.h"
#include "vm/protocol.h"

namespace lamella::vm {
namespace {

std::string number(std::size_t value) {
  std::string bytes;
  for (int i = 0; i < 4; ++i) bytes += static_cast<char>(value >> (8 * i));
  return bytes;
}

std::string frame(FrameKind kind, const std::string& payload = {}, Stream stream = Stream::input) {
  return std::string{static_cast<char>(kind), static_cast<char>(stream), 0, 0} +
         number(payload.size()) + payload;
}

std::string hello() { return frame(FrameKind::hello, number(kProtocolVersion)); }

// Returns the status, or the error's text.
std::string play(const std::string& script, int output) {
  std::array<int, 2> ends{};
  ensure(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
  const os::Fd guest_end{ends[1]};
  const std::jthread guest{[&] {
    ::send(guest_end.get(), script.data(), script.size(), MSG_NOSIGNAL);
    ::shutdown(guest_end.get(), SHUT_WR);
  }};
  Machine machine{os::Process::spawn({.arguments = {"true"}}), os::Fd{ends[0]}, {}, {}};
  const os::Fd null = os::open_file("/dev/null", O_RDWR);
  try {
    return std::to_string(
        run_session(machine, {.input = null.get(), .output = output, .error = null.get()}, "/"));
  } catch (const Error& error) {
    return error.what();
  }
}

std::string play(const std::string& script) { return play(script, os::memory_file().get()); }

std::string good_run() {
  return hello() + frame(FrameKind::data, "out", Stream::output) + frame(FrameKind::heartbeat) +
         frame(FrameKind::exited, number(7)) + frame(FrameKind::unmounted) +
         frame(FrameKind::end, "", Stream::output) + frame(FrameKind::end, "", Stream::error);
}

TEST(Session, PassesOnOutputAndStatus) {
  const os::Fd output = os::memory_file();
  EXPECT_EQ(play(good_run(), output.get()), "7");
  EXPECT_EQ(os::read_file(fmt::format("/proc/self/fd/{}", output.get())), "out");
}

TEST(Session, ARunThatIsCutShortAnywhereFails) {
  const std::string whole = good_run();
  for (std::size_t length = 0; length < whole.size(); ++length) {
    EXPECT_TRUE(play(whole.substr(0, length)).starts_with("the guest reset")) << length;
  }
}

TEST(Session, OutputThatCannotBeWrittenIsAFailure) {
  const std::string result = play(good_run(), os::open_file("/dev/full", O_WRONLY).get());
  EXPECT_TRUE(result.starts_with("cannot write the guest's output")) << result;
}

TEST(Session, RefusesWhatBreaksTheRules) {
  const std::string end = frame(FrameKind::end, "", Stream::output);
  for (const std::string& script : {
           frame(FrameKind::heartbeat),
           frame(FrameKind::hello, "x"),
           hello() + hello(),
           hello() + std::string(kFrameHeaderBytes, '\xff'),
           hello() + frame(FrameKind::data, std::string(kLargestPayload + 1, 'x'), Stream::output),
           hello() + frame(FrameKind::data, "x", Stream::input),
           hello() + end + frame(FrameKind::data, "x", Stream::output),
           hello() + frame(FrameKind::credit, number(1)),
           hello() + frame(FrameKind::exited, number(256)),
           hello() + frame(FrameKind::unmounted),
           hello() + frame(FrameKind::signal, number(9)),
       }) {
    const std::string result = play(script);
    EXPECT_TRUE(result.starts_with("the guest broke the protocol")) << result;
  }
}

TEST(Session, AGuestCannotOverrunASlowReader) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe2(ends.data(), O_CLOEXEC), 0);
  const os::Fd unread{ends[0]};
  const os::Fd output{ends[1]};
  std::string script = hello();
  while (script.size() < 2 * kStreamWindow) {
    script += frame(FrameKind::data, std::string(kLargestPayload, 'x'), Stream::output);
  }
  EXPECT_NE(play(script, output.get()).find("more data than the window"), std::string::npos);
}

TEST(Session, AnotherVersionIsNamed) {
  EXPECT_TRUE(
      play(frame(FrameKind::hello, number(99))).starts_with("lamella-init speaks version 99"));
}

TEST(Session, TheGuestsOwnWordsAreMadeHarmless) {
  EXPECT_EQ(play(frame(FrameKind::failure, "a\n\x1b[2Jb")), "a??[2Jb");
}

}  // namespace
}  // namespace lamella::vm
