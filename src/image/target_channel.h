#pragma once
#include <ext2fs/ext2fs.h>

#include <array>
#include <exception>
#include <map>
#include <vector>

#include "image/import.h"
#include "image/units.h"

namespace lamella::image {

// Lets libext2fs work on a Target, and gathers small writes into large ones.
//
// An exception must not unwind through the library, so the first one is held here, the library
// sees EIO from then on, and its caller asks for the exception with rethrow_failure().
class TargetChannel {
 public:
  explicit TargetChannel(Target& target) : target_(target) {}

  // For ext2fs_initialize, which does no I/O. Hand the channel that it opens to serve().
  static io_manager manager();
  void serve(io_channel channel) noexcept { channel->private_data = this; }
  void rethrow_failure() const;

  // For whole blocks that will not be read back soon: they bypass the cache.
  void write_through(std::uint64_t block, std::span<const std::byte> in);
  void flush();

 private:
  using Block = std::array<std::byte, kBlockBytes>;

  template <typename Action>
  static errcode_t guarded(io_channel channel, Action action) noexcept;

  void read(std::uint64_t at, std::span<std::byte> out);
  void write(std::uint64_t at, std::span<const std::byte> in);
  void zero(std::uint64_t block, std::uint64_t count);
  Block& cached(std::uint64_t block, bool keep_content);
  void forget(std::uint64_t block, std::uint64_t count);
  void append_to_run(std::uint64_t block, std::span<const std::byte> in);
  void flush_run();

  Target& target_;
  std::exception_ptr failure_;
  // The library writes a whole block for each change to an inode. Newer than the run.
  std::map<std::uint64_t, Block> cache_;
  // Adjacent blocks waiting to go out as one write.
  std::uint64_t run_start_ = 0;
  std::vector<std::byte> run_;
};

}  // namespace lamella::image
