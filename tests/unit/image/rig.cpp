#include "unit/image/rig.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "os/process.h"

namespace lamella::image {

FileTarget::FileTarget() : fd_(os::open_file(path(), O_CREAT | O_RDWR)) {}

void FileTarget::set_size(std::uint64_t bytes) {
  ensure(bytes >= size && bytes > 0 && bytes % 512 == 0);
  if (::ftruncate(fd_.get(), static_cast<off_t>(bytes)) != 0) fail_errno("cannot size the target");
  size = bytes;
}

void FileTarget::read(std::uint64_t at, std::span<std::byte> out) {
  begin_call(at, out.size());
  ensure(::pread(fd_.get(), out.data(), out.size(), static_cast<off_t>(at)) == std::ssize(out));
}

void FileTarget::write(std::uint64_t at, std::span<const std::byte> in) {
  begin_call(at, in.size());
  bytes_written += in.size();
  ensure(::pwrite(fd_.get(), in.data(), in.size(), static_cast<off_t>(at)) == std::ssize(in));
}

void FileTarget::zero(std::uint64_t at, std::uint64_t bytes) {
  begin_call(at, bytes);
  ensure(::fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(at),
                     static_cast<off_t>(bytes)) == 0);
}

std::string FileTarget::bytes_at(std::uint64_t at, std::size_t count) {
  std::string bytes(count, '\0');
  read(at, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void FileTarget::begin_call(std::uint64_t at, std::uint64_t bytes) {
  ensure(at <= size && bytes <= size - at);
  if (calls++ == failing_call) fail(ErrorCode::failed, "target failed; as the test asked");
}

std::string noise(std::size_t bytes, std::uint64_t seed) {
  std::mt19937_64 random{seed};
  std::string text(bytes + 8, '\0');
  for (std::size_t at = 0; at < bytes; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(&text[at], &word, sizeof word);
  }
  text.resize(bytes);
  return text;
}

void put_file(const os::Path& path, std::string_view bytes, std::uint64_t at) {
  const os::Fd fd = os::open_file(path, O_CREAT | O_WRONLY, 0644);
  if (::lseek(fd.get(), static_cast<off_t>(at), SEEK_SET) < 0) fail_errno("cannot seek");
  os::write_all(fd.get(), bytes);
}

testing::AssertionResult runs(const std::vector<std::string>& arguments) {
  const os::TemporaryDirectory directory;
  const os::Fd log = os::open_file(directory.path() / "log", O_CREAT | O_WRONLY);
  os::Command command{.arguments = arguments, .descriptors = {-1, log.get(), log.get()}};
  command.arguments[0] = os::find_program(arguments[0]).value_or(arguments[0]);
  const int status = os::Process::spawn(command).wait();
  return testing::AssertionResult(status == 0) << os::read_file(directory.path() / "log");
}

testing::AssertionResult is_clean(const FileTarget& target) {
  const auto checked = runs({"e2fsck", "-fn", target.path()});
  // Some faults, such as a wrong total, are only mentioned: five passes, a title and a summary.
  const std::string_view output = checked.message();
  return testing::AssertionResult(checked && std::ranges::count(output, '\n') == 7) << output;
}

testing::AssertionResult refuses(const std::function<void()>& action, std::string_view words) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const auto has = [&](std::string_view part) { return message.find(part) != std::string::npos; };
    return testing::AssertionResult(has(words) && has("; ") && !has("\n")) << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

OrdinaryUser::OrdinaryUser() : was_root_(::geteuid() == 0) {
  if (was_root_) ensure(::setegid(4242) == 0 && ::seteuid(4141) == 0);
}

OrdinaryUser::~OrdinaryUser() {
  if (was_root_) ensure(::seteuid(0) == 0 && ::setegid(0) == 0);
}

}  // namespace lamella::image
