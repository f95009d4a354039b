#include "image/files/parser/confinement.h"

#include <seccomp.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>

#include "os/error.h"
#include "os/on_exit.h"

namespace lamella::image::files {
namespace {

#ifdef __SANITIZE_ADDRESS__
// The sanitizers reserve terabytes, probe memory through a pipe, and ask for the signal stack.
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

constexpr rlim_t kMostMemory = rlim_t{4} << 30;

void lower_limit(int resource, rlim_t most) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) == 0) most = std::min(most, limit.rlim_cur);
  limit = {most, most};
  if (::setrlimit(resource, &limit) != 0) fail_errno("cannot limit the file system's reader");
}

void require(bool succeeded) {
  if (!succeeded) {
    fail(ErrorCode::unsupported,
         "cannot confine the file system's reader; use a kernel that allows seccomp filters");
  }
}

}  // namespace

void confine() {
  lower_limit(RLIMIT_CORE, 0);
  lower_limit(RLIMIT_FSIZE, 0);
  if (!kSanitized) {
    lower_limit(RLIMIT_AS, kMostMemory);
    lower_limit(RLIMIT_NOFILE, 0);
  }

  // An errno and not death, since libraries ask harmless questions and do without the answers.
  scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
  require(filter != nullptr);
  const OnExit release{[&] { seccomp_release(filter); }};
  const auto allow = [&](int call) {
    require(seccomp_rule_add(filter, SCMP_ACT_ALLOW, call, 0) == 0);
  };
  for (const int call : {SCMP_SYS(read), SCMP_SYS(write), SCMP_SYS(preadv), SCMP_SYS(preadv2),
                         SCMP_SYS(close), SCMP_SYS(brk), SCMP_SYS(mremap), SCMP_SYS(munmap),
                         SCMP_SYS(futex), SCMP_SYS(clock_gettime), SCMP_SYS(exit_group)}) {
    allow(call);
  }
  if (kSanitized) {
    for (const int call :
         {SCMP_SYS(pipe), SCMP_SYS(pipe2), SCMP_SYS(madvise), SCMP_SYS(sigaltstack)})
      allow(call);
  }
  const scmp_arg_cmp not_executable{2, SCMP_CMP_MASKED_EQ, PROT_EXEC, 0};
  require(seccomp_rule_add_array(filter, SCMP_ACT_ALLOW, SCMP_SYS(mmap), 1, &not_executable) == 0);
  require(seccomp_load(filter) == 0);
}

}  // namespace lamella::image::files
