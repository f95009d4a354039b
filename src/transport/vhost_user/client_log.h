#pragma once
#include <cstdint>
#include <string>
#include <string_view>

namespace lamella::transport::vhost_user {

// What clients cause to be logged. However much they try, it stays under a hundred lines.
class ClientLog {
 public:
  explicit ClientLog(std::string disk) : disk_(std::move(disk)) {}

  void dropped(std::string_view reason) noexcept;
  void writing_through() noexcept {
    if (!hinted_) hint();
  }

 private:
  void hint() noexcept;

  std::string disk_;
  std::uint64_t drops_ = 0;
  bool hinted_ = false;
};

}  // namespace lamella::transport::vhost_user
