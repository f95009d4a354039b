#include "image/growth/tool_sandbox.h"

#include <fcntl.h>
#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/error.h"

namespace lamella::image {
namespace {

// Debian and systemd give this id to no account. The user "nobody" would not do, because other
// processes of that user could trace the program.
constexpr uid_t kUnusedId = 65530;

// Every kind of access that the first version of Landlock knows.
constexpr std::uint64_t kEveryAccess = (LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1;
constexpr std::uint64_t kRunning = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_EXECUTE;
constexpr std::uint64_t kChanging = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_WRITE_FILE;

// Returns an empty descriptor if the kernel lacks Landlock.
os::Fd ruleset_for(const os::Path& program, int file) {
  const landlock_ruleset_attr handled{.handled_access_fs = kEveryAccess};
  os::Fd ruleset{
      static_cast<int>(::syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0))};
  if (!ruleset) return ruleset;
  const auto grant = [&](int fd, std::uint64_t access) {
    const landlock_path_beneath_attr rule{.allowed_access = access, .parent_fd = fd};
    if (::syscall(SYS_landlock_add_rule, ruleset.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0) !=
        0) {
      fail_errno("cannot confine {}", program.native());
    }
  };
  // The program's libraries lie in ../lib. It reads /proc to see whether the file is mounted, and
  // Landlock still keeps it from other processes' private files there.
  const os::Path libraries = os::resolved(program).parent_path().parent_path() / "lib";
  for (const char* path : {program.c_str(), libraries.c_str(), "/usr", "/lib", "/lib64", "/proc",
                           "/nix/store", "/etc/ld.so.cache", "/etc/e2fsck.conf", "/dev/urandom"}) {
    if (const os::Fd fd{::open(path, O_PATH | O_CLOEXEC)}) grant(fd.get(), kRunning);
  }
  // Without this, each message of e2fsck would begin with a complaint.
  grant(os::open_file("/dev/null", O_PATH).get(), kChanging);
  grant(file, kChanging);
  return ruleset;
}

}  // namespace

os::Confinement calls_of_e2fsprogs(const std::string& program) {
  os::Confinement calls{program};
  calls.allow({SCMP_SYS(execve), SCMP_SYS(mmap), SCMP_SYS(mprotect), SCMP_SYS(arch_prctl),
               SCMP_SYS(set_tid_address), SCMP_SYS(sigaltstack), SCMP_SYS(getrandom),
               SCMP_SYS(getpid), SCMP_SYS(getuid), SCMP_SYS(geteuid), SCMP_SYS(getgid),
               SCMP_SYS(getegid), SCMP_SYS(getrusage), SCMP_SYS(sysinfo), SCMP_SYS(uname),
               SCMP_SYS(gettimeofday), SCMP_SYS(time)});
  calls.allow({SCMP_SYS(access),     SCMP_SYS(readlink),  SCMP_SYS(getcwd),  SCMP_SYS(fstat),
               SCMP_SYS(newfstatat), SCMP_SYS(statx),     SCMP_SYS(fstatfs), SCMP_SYS(statfs),
               SCMP_SYS(read),       SCMP_SYS(write),     SCMP_SYS(pread64), SCMP_SYS(pwrite64),
               SCMP_SYS(writev),     SCMP_SYS(lseek),     SCMP_SYS(fsync),   SCMP_SYS(fallocate),
               SCMP_SYS(ftruncate),  SCMP_SYS(fadvise64), SCMP_SYS(dup2),    SCMP_SYS(close)});
  // The first version of Landlock lets a program truncate any file that it may read.
  calls.allow_if(SCMP_SYS(openat), {2, SCMP_CMP_MASKED_EQ, O_TRUNC, 0});
  calls.allow_if(SCMP_SYS(prlimit64), {0, SCMP_CMP_EQ, 0});
  calls.allow({SCMP_SYS(dup), SCMP_SYS(getppid)});
  for (const scmp_datum_t command : {F_DUPFD, F_GETFD, F_SETFD, F_GETFL}) {
    calls.allow_if(SCMP_SYS(fcntl), {1, SCMP_CMP_EQ, command});
  }
  calls.allow_threads();
  return calls;
}

// This makes raw system calls, because the C library's wrappers would wait for threads that a
// forked child does not have.
bool leave_root() noexcept {
  if (::geteuid() != 0) return true;
  int death_signal = 0;
  ::prctl(PR_GET_PDEATHSIG, &death_signal);
  // EINVAL means that the user namespace does not map this id. Root in such a namespace is not the
  // real root.
  if (::syscall(SYS_setresgid, kUnusedId, kUnusedId, kUnusedId) != 0) return errno == EINVAL;
  return ::syscall(SYS_setgroups, 0, nullptr) == 0 &&
         ::syscall(SYS_setresuid, kUnusedId, kUnusedId, kUnusedId) == 0 &&
         ::prctl(PR_SET_PDEATHSIG, death_signal) == 0;  // A change of user clears it.
}

ToolSandbox::ToolSandbox(const os::Path& program, int file)
    : ruleset_(ruleset_for(program, file)), filter_(calls_of_e2fsprogs(program).filter()) {
  // The file has no name, so only the program that inherits it can open it.
  if (!ruleset_ && ::fchmod(file, 0666) != 0) fail_errno("cannot confine {}", program.native());
}

bool ToolSandbox::enter() const noexcept {
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         (ruleset_ ? ::syscall(SYS_landlock_restrict_self, ruleset_.get(), 0) == 0
                   : leave_root()) &&
         os::submit_to(filter_);
}

}  // namespace lamella::image
