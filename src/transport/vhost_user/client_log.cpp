#include "transport/vhost_user/client_log.h"

#include <spdlog/spdlog.h>

#include <bit>

namespace lamella::transport::vhost_user {

void ClientLog::dropped(std::string_view reason) noexcept {
  constexpr std::uint64_t kAlwaysLogged = 16;
  ++drops_;
  if (drops_ > kAlwaysLogged && !std::has_single_bit(drops_)) return;
  spdlog::warn("'{}': dropped a vhost-user client ({} so far): {}", disk_, drops_, reason);
}

void ClientLog::hint() noexcept {
  hinted_ = true;
  spdlog::warn(
      "'{}': the guest will not flush, so every write is synced, which is slow; turn its write "
      "cache on (in Firecracker, set the drive's cache_type to Writeback), or attach with --cache "
      "unsafe",
      disk_);
}

}  // namespace lamella::transport::vhost_user
