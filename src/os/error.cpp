#include "os/error.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace lamella {
namespace {

constexpr std::array<std::string_view, 8> kCodeNames{
    "invalid", "not_found", "exists", "busy", "unsupported", "damaged", "cancelled", "failed"};

std::string_view next_step(int cause) {
  switch (cause) {
    case ENOENT:
    case ENOTDIR:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
      return "; check the path";
    case EACCES:
    case EPERM:
    case EROFS:
      return "; check its owner and permissions";
    case ENOSPC:
    case EDQUOT:
      return "; free some space and try again";
    case EIO:
      return "; check the device and the kernel's log";
    case EMFILE:
      return "; raise the limit on open files (ulimit -n)";
    case EFBIG:
      return "; use a file system that allows larger files";
    default:
      return "";
  }
}

}  // namespace

std::string_view name_of(ErrorCode code) { return kCodeNames.at(static_cast<std::size_t>(code)); }

ErrorCode error_code_named(std::string_view name) {
  for (std::size_t i = 0; i < kCodeNames.size(); ++i) {
    if (kCodeNames[i] == name) return static_cast<ErrorCode>(i);
  }
  return ErrorCode::failed;
}

Error system_failure(int cause, std::string_view action) {
  return {cause == ENOENT ? ErrorCode::not_found : ErrorCode::failed,
          fmt::format("{}: {}{}", action, std::generic_category().message(cause), next_step(cause)),
          cause};
}

void abort_at(const std::source_location& where) noexcept {
  std::fprintf(stderr, "lamella: internal error at %s:%u\n", where.file_name(), where.line());
  std::abort();
}

}  // namespace lamella
