#include "image/sources/tool.h"

#include <sys/mman.h>

#include "os/error.h"
#include "os/process.h"

namespace lamella::image {
namespace {

os::Fd memory_file() {
  os::Fd file{::memfd_create("tool", MFD_CLOEXEC)};
  if (!file) fail_errno("cannot make a file in memory");
  return file;
}

int rewound(const os::Fd& file) {
  ::lseek(file.get(), 0, SEEK_SET);
  return file.get();
}

}  // namespace

ToolOutcome run_tool(std::vector<std::string> arguments, std::string_view input,
                     const std::vector<int>& files) {
  const os::Fd in = memory_file();
  const os::Fd out = memory_file();
  const os::Fd errors = memory_file();
  os::write_all(in.get(), input);
  os::Command command{.arguments = std::move(arguments),
                      .descriptors = {rewound(in), out.get(), errors.get()},
                      .dies_with_parent = true};
  for (const int file : files) command.descriptors.push_back(file);
  const int status = os::Process::spawn(command).wait();
  return {status, os::read_all(rewound(out)), os::read_all(rewound(errors))};
}

}  // namespace lamella::image
