#include "vm/tool.h"

#include <sys/mman.h>

#include "os/error.h"
#include "os/files.h"

namespace lamella::vm {
namespace {

std::string content_of(const os::Fd& file) {
  return os::read_file(fmt::format("/proc/self/fd/{}", file.get()));
}

}  // namespace

os::Fd memory_file(std::string_view content) {
  os::Fd file{::memfd_create("lamella", MFD_CLOEXEC)};
  if (!file) fail_errno("cannot create a file in memory");
  os::write_all(file.get(), content);
  return file;
}

ToolResult run_tool(os::Command command) {
  const os::Fd output = memory_file();
  const os::Fd errors = memory_file();
  command.descriptors.insert(command.descriptors.begin(), {-1, output.get(), errors.get()});
  command.dies_with_parent = true;
  const int status = os::Process::spawn(command).wait();
  return {status, content_of(output), content_of(errors)};
}

}  // namespace lamella::vm
