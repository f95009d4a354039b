// An indexed directory is a root block, then leaves of names in hash order, then, if the root
// cannot point at every leaf, one level of nodes. To a reader that knows no index, the root looks
// like a block with only "." and "..", and a node like an empty block.
#include "image/ext4_directory.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "image/ext4_inode.h"

namespace lamella::image {
namespace {

constexpr std::size_t kRecordHeadBytes = 8;
constexpr std::size_t kLeafRoom = kBlockBytes - sizeof(ext2_dir_entry_tail);
constexpr std::size_t kDotBytes = 12;
constexpr std::size_t kRootInfoAt = 2 * kDotBytes;
constexpr std::size_t kRootTableAt = kRootInfoAt + sizeof(ext2_dx_root_info);
constexpr std::size_t kNodeTableAt = kRecordHeadBytes;

constexpr std::size_t table_capacity(std::size_t table_at) {
  return (kBlockBytes - table_at - sizeof(ext2_dx_tail)) / sizeof(ext2_dx_entry);
}

struct Record {
  std::string_view name;
  Ext4Directory::Child child{};
  ext2_dirhash_t hash = 0;

  std::size_t bytes() const { return round_up(kRecordHeadBytes + name.size(), 4); }
};

// The lowest hash under a block.
struct Pointer {
  std::uint32_t hash;
  std::uint32_t block;
};

template <typename Value>
void put(std::span<std::byte> block, std::size_t at, const Value& value) {
  std::memcpy(block.subspan(at, sizeof value).data(), &value, sizeof value);
}

void put_record(std::span<std::byte> block, std::size_t at, std::size_t length,
                const Record& record) {
  put(block, at, ext2fs_cpu_to_le32(record.child.inode));
  put(block, at + 4, ext2fs_cpu_to_le16(static_cast<std::uint16_t>(length)));
  put(block, at + 6, static_cast<std::uint8_t>(record.name.size()));
  put(block, at + 7, record.child.file_type);
  std::ranges::copy(std::as_bytes(std::span(record.name)),
                    block.subspan(at + kRecordHeadBytes).begin());
}

void put_table(std::span<std::byte> block, std::size_t at, std::span<const Pointer> pointers) {
  for (std::size_t i = 0; i < pointers.size(); ++i) {
    put(block, at + i * sizeof(ext2_dx_entry),
        ext2_dx_entry{ext2fs_cpu_to_le32(pointers[i].hash), ext2fs_cpu_to_le32(pointers[i].block)});
  }
  // The first hash is implied, and these take its place.
  put(block, at,
      ext2_dx_countlimit{ext2fs_cpu_to_le16(static_cast<std::uint16_t>(table_capacity(at))),
                         ext2fs_cpu_to_le16(static_cast<std::uint16_t>(pointers.size()))});
}

std::size_t count_that_fits_a_leaf(std::span<const Record> records) {
  std::size_t count = 0;
  for (std::size_t used = 0; count < records.size(); ++count) {
    used += records[count].bytes();
    if (used > kLeafRoom) break;
  }
  return count;
}

class DirectoryBlocks {
 public:
  DirectoryBlocks(Ext4Volume& volume, ext2_ino_t number) : volume_(volume), number_(number) {}

  std::span<const std::byte> bytes() const { return bytes_; }

  void add_leaf(std::span<const Record> records) {
    const auto block = add_block();
    std::size_t at = 0;
    for (const Record& record : records) {
      put_record(block, at, &record == &records.back() ? kLeafRoom - at : record.bytes(), record);
      at += record.bytes();
    }
    ext2fs_initialize_dirent_tail(volume_.fs(), EXT2_DIRENT_TAIL(block.data(), kBlockBytes));
    seal(block);
  }

  void add_index(const Record& self, const Record& parent, std::span<Record> records) {
    sort_by_hash(records);
    add_block();
    std::vector<Pointer> pointers = add_leaves(records);
    const bool has_nodes = pointers.size() > table_capacity(kRootTableAt);
    if (has_nodes) pointers = add_nodes(pointers);
    if (pointers.size() > table_capacity(kRootTableAt)) {
      fail(ErrorCode::invalid, "a directory of {} entries is more than ext4 can index; split it",
           records.size());
    }
    const auto root = std::span(bytes_).first(kBlockBytes);
    put_record(root, 0, kDotBytes, self);
    put_record(root, kDotBytes, kBlockBytes - kDotBytes, parent);
    put(root, kRootInfoAt,
        ext2_dx_root_info{.hash_version = EXT2_HASH_HALF_MD4,
                          .info_length = sizeof(ext2_dx_root_info),
                          .indirect_levels = static_cast<std::uint8_t>(has_nodes)});
    put_table(root, kRootTableAt, pointers);
    seal(root);
  }

 private:
  std::uint32_t block_count() const {
    return static_cast<std::uint32_t>(bytes_.size() / kBlockBytes);
  }

  std::span<std::byte> add_block() {
    bytes_.resize(bytes_.size() + kBlockBytes);
    return std::span(bytes_).last(kBlockBytes);
  }

  void seal(std::span<std::byte> block) {
    volume_.check(ext2fs_dir_block_csum_set(volume_.fs(), number_,
                                            reinterpret_cast<ext2_dir_entry*>(block.data())));
  }

  void sort_by_hash(std::span<Record> records) {
    for (Record& record : records) {
      volume_.check(ext2fs_dirhash(EXT2_HASH_HALF_MD4_UNSIGNED, record.name.data(),
                                   static_cast<int>(record.name.size()),
                                   volume_.fs()->super->s_hash_seed, &record.hash, nullptr));
    }
    std::ranges::stable_sort(records, {}, &Record::hash);
  }

  std::vector<Pointer> add_leaves(std::span<const Record> records) {
    std::vector<Pointer> pointers;
    for (std::size_t next = 0; next < records.size();) {
      // The low bit tells a lookup that this hash began in the leaf before.
      const bool continued = next > 0 && records[next - 1].hash == records[next].hash;
      pointers.push_back({records[next].hash | (continued ? 1U : 0U), block_count()});
      const std::size_t count = count_that_fits_a_leaf(records.subspan(next));
      add_leaf(records.subspan(next, count));
      next += count;
    }
    return pointers;
  }

  std::vector<Pointer> add_nodes(std::span<const Pointer> leaves) {
    std::vector<Pointer> pointers;
    while (!leaves.empty()) {
      const std::size_t count = std::min(leaves.size(), table_capacity(kNodeTableAt));
      pointers.push_back({leaves.front().hash, block_count()});
      const auto block = add_block();
      put_record(block, 0, kBlockBytes, {});
      put_table(block, kNodeTableAt, leaves.first(count));
      seal(block);
      leaves = leaves.subspan(count);
    }
    return pointers;
  }

  Ext4Volume& volume_;
  ext2_ino_t number_;
  std::vector<std::byte> bytes_;
};

}  // namespace

void write_directory(Ext4Volume& volume, ext2_ino_t number, const Ext4Directory& directory) {
  std::vector<Record> records{{".", {number, EXT2_FT_DIR}},
                              {"..", {directory.parent, EXT2_FT_DIR}}};
  std::size_t links = 2;
  for (const auto& [name, child] : directory.children) {
    records.push_back({name, child});
    if (child.file_type == EXT2_FT_DIR) ++links;
  }

  Ext4Inode inode(volume, number);
  DirectoryBlocks blocks(volume, number);
  if (count_that_fits_a_leaf(records) == records.size()) {
    blocks.add_leaf(records);
  } else {
    blocks.add_index(records[0], records[1], std::span(records).subspan(2));
    inode.fields().i_flags |= EXT2_INDEX_FL;
  }
  inode.write_content(blocks.bytes());
  // A count of 1 means "too many to count".
  inode.fields().i_links_count = static_cast<std::uint16_t>(links <= EXT2_LINK_MAX ? links : 1);
  inode.save();
}

}  // namespace lamella::image
