#include "image/files/parser/partitions.h"

#include <ext2fs/ext2fs.h>
#include <fcntl.h>
#include <libfdisk/libfdisk.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "image/partition_table.h"
#include "image/units.h"
#include "os/error_code.h"
#include "os/files.h"
#include "os/libraries/confinement.h"

namespace lamella::image::files {
namespace {

constexpr int kDiskFd = 3;
// Partitioning tools leave up to this much unused at the end of a disk.
constexpr std::uint64_t kSlackBytes = 16 * kMebibyte;
constexpr std::uint64_t kMbrReachBytes = std::uint64_t{0xffff'ffff} * block::kSectorBytes;
// Of the first entry of an MBR.
constexpr off_t kBootFlagAt = 446;
constexpr std::string_view kBootFlag = "\x80";
constexpr std::string_view kProtectiveType = "\xee";

struct Partition {
  std::size_t index = 0;
  Region place;
  // MBR's extended partition, and the logical ones in it.
  bool is_extended = false;
  bool is_logical = false;

  std::uint64_t end() const { return place.at + place.bytes; }
};

bool has_magic_at(std::uint64_t at, std::string_view magic) {
  std::string found(magic.size(), '\0');
  return ::pread(kDiskFd, found.data(), found.size(), static_cast<off_t>(at)) > 0 && found == magic;
}

class PartitionTable {
 public:
  PartitionTable(std::uint64_t disk_bytes, bool writable) {
    if (!context_) throw std::bad_alloc{};
    fdisk_disable_dialogs(context_.get(), 1);
    fdisk_enable_listonly(context_.get(), writable ? 0 : 1);
    require(fdisk_assign_device_by_fd(context_.get(), kDiskFd, "disk", writable ? 0 : 1));
    if (!is(FDISK_DISKLABEL_GPT) && !is(FDISK_DISKLABEL_DOS)) return;
    const std::uint64_t disk_sectors = disk_bytes / block::kSectorBytes;
    for (std::size_t index = 0; index < fdisk_get_npartitions(context_.get()); ++index) {
      const Entry entry = new_entry();
      fdisk_partition* facts = entry.get();
      if (fdisk_get_partition(context_.get(), index, &facts) != 0 ||
          fdisk_partition_is_used(facts) == 0) {
        continue;
      }
      const std::uint64_t first = fdisk_partition_get_start(facts);
      const std::uint64_t count = fdisk_partition_get_size(facts);
      if (count == 0 || first >= disk_sectors || count > disk_sectors - first) continue;
      partitions_.push_back({index,
                             {first * block::kSectorBytes, count * block::kSectorBytes},
                             fdisk_partition_is_container(facts) != 0,
                             fdisk_partition_is_nested(facts) != 0});
    }
  }

  const std::vector<Partition>& partitions() const { return partitions_; }
  bool is(fdisk_labeltype type) const { return fdisk_is_labeltype(context_.get(), type) != 0; }
  // libfdisk has already moved a GPT's backup to the end of the disk, in memory.
  std::uint64_t usable_end() const {
    return (fdisk_get_last_lba(context_.get()) + 1) * block::kSectorBytes;
  }

  void move_end(const Partition& partition, std::uint64_t end) {
    const Entry change = new_entry();
    fdisk_partition_size_explicit(change.get(), 1);
    require(
        fdisk_partition_set_size(change.get(), (end - partition.place.at) / block::kSectorBytes));
    require(fdisk_set_partition(context_.get(), partition.index, change.get()));
  }
  void write() {
    // libfdisk clears the boot flag of a GPT's protective MBR, without which some BIOSes do not
    // boot.
    const bool is_bootable = has_magic_at(kBootFlagAt, kBootFlag);
    require(fdisk_write_disklabel(context_.get()));
    if (!is_bootable) return;
    if (::lseek(kDiskFd, kBootFlagAt, SEEK_SET) < 0) fail_errno("its table cannot be written");
    os::write_all(kDiskFd, kBootFlag);
  }

 private:
  using Entry = std::unique_ptr<fdisk_partition, void (*)(fdisk_partition*)>;

  static Entry new_entry() {
    Entry entry{fdisk_new_partition(), fdisk_unref_partition};
    if (!entry) throw std::bad_alloc{};
    return entry;
  }
  static void require(int result) {
    if (result != 0) fail(ErrorCode::damaged, "libfdisk fails on its table with error {}", result);
  }

  std::unique_ptr<fdisk_context, void (*)(fdisk_context*)> context_{fdisk_new_context(),
                                                                    fdisk_unref_context};
  std::vector<Partition> partitions_;
};

bool is_ext4_with_etc(const Region& place) {
  ext2_filsys fs = nullptr;
  // The library closes the descriptor that it gets.
  if (ext2fs_open2(std::to_string(::dup(kDiskFd)).c_str(),
                   fmt::format("offset={}", place.at).c_str(),
                   EXT2_FLAG_64BITS | EXT2_FLAG_SKIP_MMP | EXT2_FLAG_FORCE, 0, 0, unixfd_io_manager,
                   &fs) != 0) {
    return false;
  }
  ext2_ino_t found = 0;
  const errcode_t result = ext2fs_lookup(fs, EXT2_ROOT_INO, "etc", 3, nullptr, &found);
  ext2fs_free(fs);
  return result == 0;
}

// The guest's init chooses by the same rule, in vm/init/root_partition.cpp.
Partition root_among(std::vector<Partition> partitions) {
  std::erase_if(partitions, [](const Partition& one) { return one.is_extended; });
  std::ranges::stable_sort(partitions, std::greater{},
                           [](const Partition& one) { return one.place.bytes; });
  for (const Partition& one : partitions) {
    if (has_magic_at(one.place.at, "XFSB") || is_ext4_with_etc(one.place) ||
        has_magic_at(one.place.at + 0x10040, "_BHRfS_M")) {
      return one;
    }
  }
  return partitions.empty() ? Partition{} : partitions.front();
}

Region grow_root(PartitionTable& table, std::uint64_t disk_bytes) {
  // The backup would do, but it is no longer at the end of a disk that has grown.
  const auto is_protective = [](std::size_t at) { return has_magic_at(at, kProtectiveType); };
  if (table.is(FDISK_DISKLABEL_DOS) && std::ranges::any_of(kPartitionTypesAt, is_protective)) {
    fail(ErrorCode::damaged, "its GPT is damaged");
  }
  const Partition root = root_among(table.partitions());
  if (root.place.bytes == 0) fail(ErrorCode::damaged, "its table has no partition");
  if (table.is(FDISK_DISKLABEL_DOS) && disk_bytes > kMbrReachBytes + kSlackBytes) {
    fail(ErrorCode::unsupported, "its table is an MBR, which reaches only 2 TiB");
  }
  const Partition* follower = nullptr;
  std::uint64_t used_end = 0;
  for (const Partition& other : table.partitions()) {
    used_end = std::max(used_end, other.end());
    if (other.place.at > root.place.at) follower = &other;
  }
  if (follower != nullptr && disk_bytes - used_end > kSlackBytes) {
    fail(ErrorCode::unsupported, "partition {} lies between its root partition and the free space",
         follower->index + 1);
  }
  const std::uint64_t end = std::min(table.usable_end(), disk_bytes) / kMebibyte * kMebibyte;
  if (follower != nullptr || end <= root.end()) return root.place;
  for (const Partition& other : table.partitions()) {
    if (other.is_extended && root.is_logical && other.end() < end) table.move_end(other, end);
  }
  table.move_end(root, end);
  table.write();
  return {root.place.at, end - root.place.at};
}

// Both libraries want a descriptor, and so more system calls than the file system's reader has.
void confine_to_disk(std::uint64_t writable_bytes) {
  os::Confinement calls{"the partition table's reader"};
  calls.allow({SCMP_SYS(read), SCMP_SYS(write), SCMP_SYS(pread64), SCMP_SYS(lseek), SCMP_SYS(fstat),
               SCMP_SYS(newfstatat), SCMP_SYS(fsync), SCMP_SYS(dup), SCMP_SYS(close)});
  for (const scmp_datum_t command : {F_GETFD, F_GETFL}) {
    calls.allow_if(SCMP_SYS(fcntl), {1, SCMP_CMP_EQ, command});
  }
  const auto filter = calls.filter();
  os::lower_limit(RLIMIT_FSIZE, writable_bytes);
  if (!os::kSanitized) os::lower_limit(RLIMIT_AS, 4 * kGibibyte);
  calls.enter(filter);
}

}  // namespace

int do_partition_job(std::string_view verb) try {
  const off_t size = ::lseek(kDiskFd, 0, SEEK_END);
  if (size < 0) fail_errno("it has no disk");
  const auto disk_bytes = static_cast<std::uint64_t>(size);
  const bool grows = verb == kGrowRoot;
  confine_to_disk(grows ? disk_bytes : kMebibyte);
  PartitionTable table{disk_bytes, grows};
  const Region root = grows ? grow_root(table, disk_bytes) : root_among(table.partitions()).place;
  os::write_all(STDOUT_FILENO, fmt::format("{} {}\n", root.at, root.bytes));
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return code_of(error) == ErrorCode::damaged ? kTableIsDamaged : 1;
}

}  // namespace lamella::image::files
