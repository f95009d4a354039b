#pragma once
#include <gtest/gtest.h>

#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "image/import.h"
#include "os/error.h"

namespace lamella::image {

inline constexpr std::uint64_t kMiB = std::uint64_t{1} << 20;
inline constexpr std::uint64_t kGiB = kMiB << 10;
inline constexpr std::uint64_t kTiB = kMiB << 20;

// A sparse file that holds its user to Target's contract, and counts the calls.
class FileTarget final : public Target {
 public:
  FileTarget();

  void set_size(std::uint64_t bytes) override;
  void read(std::uint64_t at, std::span<std::byte> out) override;
  void write(std::uint64_t at, std::span<const std::byte> in) override;
  void zero(std::uint64_t at, std::uint64_t bytes) override;

  os::Path path() const { return directory_.path() / "image"; }
  std::string bytes_at(std::uint64_t at, std::size_t count);

  std::uint64_t size = 0;
  std::uint64_t calls = 0;
  std::uint64_t bytes_written = 0;
  // This call, counted from 0, throws "target failed".
  std::uint64_t failing_call = std::numeric_limits<std::uint64_t>::max();

 private:
  void begin_call(std::uint64_t at, std::uint64_t bytes);

  os::TemporaryDirectory directory_;
  os::Fd fd_;
};

std::string noise(std::size_t bytes, std::uint64_t seed = 1);
// Creates the file if need be, and keeps what else is in it.
void put_file(const os::Path& path, std::string_view bytes, std::uint64_t at = 0);

// Passes if the program exits with 0. Either way the message is its output.
testing::AssertionResult runs(const std::vector<std::string>& arguments);
// Passes if e2fsck finds nothing to repair and nothing to improve.
testing::AssertionResult is_clean(const FileTarget& target);
// Passes if the action throws a one-line Error that has these words, and a next step.
testing::AssertionResult refuses(const std::function<void()>& action, std::string_view words);

// Takes a root process down to an ordinary user for a scope. Anyone else stays who they are.
class OrdinaryUser {
 public:
  OrdinaryUser();
  OrdinaryUser(const OrdinaryUser&) = delete;
  OrdinaryUser& operator=(const OrdinaryUser&) = delete;
  ~OrdinaryUser();

 private:
  bool was_root_;
};

}  // namespace lamella::image
