// A load that knows what every byte it reads may hold. Each word that it writes names its place and
// its write. Requests overlap at depth, so a read may see any write that no other had both followed
// and finished when the read began. A lost write shows, and so does one that is repeated late.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "os/files.h"
#include "support/vhost_client.h"

namespace lamella::test {

// A client of one transport, with a buffer for each request in flight. Any failure throws Error.
class LoadTarget {
 public:
  static constexpr unsigned kDepth = 32;
  static constexpr std::uint32_t kLargestBytes = 512 * 1024;

  enum class Kind : std::uint8_t { read, write, zero, flush };
  struct Job {
    Kind kind;
    std::uint64_t offset;
    std::uint32_t bytes;
  };

  virtual ~LoadTarget() = default;
  virtual std::uint64_t* buffer(unsigned slot) = 0;
  virtual void submit(unsigned slot, const Job& job) = 0;
  // Waits for some to finish, and gives their slots.
  virtual std::vector<unsigned> reap() = 0;
  // Makes the server handle something other than a request, and leaves the connection in use.
  virtual void stir(std::uint64_t choice) = 0;
};

std::unique_ptr<LoadTarget> make_vhost_target(const os::Path& socket, const VhostOptions& options);
std::unique_ptr<LoadTarget> make_nbd_target(const os::Path& socket);
std::unique_ptr<LoadTarget> make_file_target(const os::Path& file);

// The disk starts out as zeros. A wrong byte throws Error.
class VerifyingLoad {
 public:
  static constexpr std::uint64_t kBytes = std::uint64_t{4} << 20;
  // For each sector, when the latest of its finished writes began.
  using Floors = std::vector<std::uint64_t>;

  VerifyingLoad(LoadTarget& target, std::uint64_t seed);

  // Fills the free slots, and waits for some to finish.
  void step();
  // Waits for all, and then reads the whole disk.
  void finish();
  std::uint64_t finished_requests() const { return finished_; }

  // To check a copy of the disk, take the floors before it is made.
  Floors floors() const { return floors_; }
  void check_copy(const os::Path& file, const Floors& floors) const;

 private:
  struct Write {
    LoadTarget::Job job;
    std::uint64_t finished_at = UINT64_MAX;
  };
  struct Pending {
    LoadTarget::Job job;
    std::uint64_t began_at;
    std::size_t version;
    Floors floors;
  };
  struct Zeroing {
    unsigned pending = 0;
    std::uint64_t finished_at = 1;
  };

  LoadTarget::Job choose();
  void begin(unsigned slot, const LoadTarget::Job& job);
  void end(unsigned slot);
  void drain();
  void check(std::uint64_t offset, const std::uint64_t* words, const Floors& floors) const;
  bool may_hold(std::uint64_t sector, std::uint64_t version, std::uint64_t floor) const;

  LoadTarget& target_;
  std::mt19937_64 random_;
  std::uint64_t now_ = 1;
  std::uint64_t finished_ = 0;
  std::vector<std::optional<Pending>> slots_{LoadTarget::kDepth};
  // By version. Version 0 is zeros.
  std::vector<Write> writes_{1};
  Floors floors_;
  std::vector<Zeroing> zeroings_;
};

}  // namespace lamella::test
