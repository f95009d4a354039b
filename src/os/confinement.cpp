#include "os/confinement.h"

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "os/error.h"

namespace lamella::os {

void lower_limit(int resource, rlim_t most) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) == 0) most = std::min(most, limit.rlim_cur);
  limit = {most, most};
  if (::setrlimit(resource, &limit) != 0) fail_errno("cannot lower a limit of this process");
}

Confinement::Confinement(std::string who)
    : who_(std::move(who)), filter_(seccomp_init(SCMP_ACT_ERRNO(EPERM)), seccomp_release) {
  require(filter_ != nullptr);
  allow({SCMP_SYS(brk), SCMP_SYS(mremap), SCMP_SYS(munmap), SCMP_SYS(madvise), SCMP_SYS(futex),
         SCMP_SYS(clock_gettime), SCMP_SYS(exit_group)});
  for (const int call : {SCMP_SYS(mmap), SCMP_SYS(mprotect)}) {
    allow_if(call, {2, SCMP_CMP_MASKED_EQ, PROT_EXEC, 0});
  }
  if (kSanitized) allow({SCMP_SYS(pipe), SCMP_SYS(pipe2), SCMP_SYS(sigaltstack)});
}

void Confinement::allow(std::initializer_list<int> calls) {
  for (const int call : calls) {
    require(seccomp_rule_add(filter_.get(), SCMP_ACT_ALLOW, call, 0) == 0);
  }
}

void Confinement::allow_if(int call, const scmp_arg_cmp& condition) {
  require(seccomp_rule_add_array(filter_.get(), SCMP_ACT_ALLOW, call, 1, &condition) == 0);
}

void Confinement::refuse_with(int call, int cause) {
  require(seccomp_rule_add(filter_.get(), SCMP_ACT_ERRNO(cause), call, 0) == 0);
}

void Confinement::enter() {
  lower_limit(RLIMIT_CORE, 0);
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  if (::syscall(SYS_capset, &header, none.data()) != 0) {
    fail_errno("cannot take its privileges from {}", who_);
  }
  // This sets no_new_privs too.
  require(seccomp_load(filter_.get()) == 0);
}

void Confinement::require(bool succeeded) const {
  if (!succeeded) {
    fail(ErrorCode::unsupported, "cannot confine {}; use a kernel that allows seccomp filters",
         who_);
  }
}

}  // namespace lamella::os
