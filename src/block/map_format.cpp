#include "block/map_format.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "os/error.h"

namespace lamella::block {
namespace {

struct RecordHeader {
  std::uint64_t checksum;
  std::uint64_t generation;
  std::uint64_t count;
};

template <typename Plain>
std::span<std::byte> bytes_of(Plain& value) {
  return std::as_writable_bytes(std::span{&value, 1});
}

std::uint64_t checksum_of(const MapHeader& header) {
  return XXH3_64bits(&header, offsetof(MapHeader, checksum));
}

// Covers all but the leading checksum. The seed rejects intact bytes of another time or place.
std::uint64_t checksum_of(std::span<const std::byte> bytes, std::uint64_t generation,
                          std::uint64_t offset) {
  const auto covered = bytes.subspan(sizeof(std::uint64_t));
  return XXH3_64bits_withSeed(covered.data(), covered.size(), std::rotl(generation, 40) ^ offset);
}

bool is_valid(const StoredExtent& stored) {
  return stored.count > 0 && stored.end() <= kMostBlocks &&
         stored.state <= static_cast<std::uint32_t>(BlockState::zero);
}

// So that no offset overflows, and no new table lands on the header.
bool is_valid(const MapHeader& header) {
  return header.table_offset >= kPageBytes && header.table_offset % kPageBytes == 0 &&
         header.table_offset <= kLargestDiskBytes && header.extents <= kMostBlocks &&
         header.first_block <= header.end_block && header.end_block <= kMostBlocks;
}

std::uint64_t record_bytes(std::uint64_t count) {
  return next_boundary(sizeof(RecordHeader) + count * sizeof(StoredExtent) - 1, kSectorBytes);
}

// Leaves `record` empty if no whole record of this generation starts at `offset`.
int read_record(os::File& map, std::uint64_t generation, std::uint64_t offset, std::uint64_t room,
                std::vector<std::byte>& record) {
  record.clear();
  RecordHeader head{};
  if (const int cause = map.read_bytes(offset, bytes_of(head))) return cause;
  if (head.generation != generation || head.count > room || record_bytes(head.count) > room) {
    return 0;
  }
  record.resize(record_bytes(head.count));
  if (const int cause = map.read_bytes(offset, record)) return cause;
  if (checksum_of(record, generation, offset) != head.checksum) record.clear();
  return 0;
}

int apply_record(std::span<const std::byte> record,
                 const std::function<int(const Extent&)>& apply) {
  RecordHeader head{};
  std::memcpy(&head, record.data(), sizeof head);
  for (std::uint64_t i = 0; i < head.count; ++i) {
    StoredExtent stored{};
    std::memcpy(&stored, &record[sizeof head + i * sizeof stored], sizeof stored);
    if (const int cause = is_valid(stored) ? apply(stored.extent()) : EBADMSG) return cause;
  }
  return 0;
}

int replay_log(os::File& map, const MapHeader& header,
               const std::function<int(const Extent&)>& apply) {
  const std::uint64_t size = map.size();
  std::vector<std::byte> record;
  bool ended = false;
  for (std::uint64_t at = header.log_offset(); at + kSectorBytes <= size;) {
    if (const int cause = read_record(map, header.generation, at, size - at, record)) return cause;
    if (record.empty()) {
      ended = true;
      at += kSectorBytes;
      continue;
    }
    // A record is written only once the one before it is durable, so a power cut tears only the
    // last. One beyond a gap means that flushed changes were damaged.
    if (const int cause = ended ? EBADMSG : apply_record(record, apply)) return cause;
    at += record.size();
  }
  return 0;
}

}  // namespace

MapHeader read_header(os::File& map, std::uint64_t layer_id) {
  MapHeader header;
  const int cause = map.read_bytes(0, bytes_of(header));
  if (cause != ENODATA) check(cause, fmt::format("cannot read the map of layer {}", layer_id));
  const bool ours = cause == 0 && header.magic == MapHeader::kMagic;
  if (ours && header.version > MapHeader::kVersion) {
    fail(ErrorCode::unsupported, "layer {} has format {}, and this Lamella reads {}; upgrade it",
         layer_id, header.version, MapHeader::kVersion);
  }
  if (!ours || header.checksum != checksum_of(header) || !is_valid(header)) {
    fail(ErrorCode::damaged, "the map of layer {} is damaged; restore it from a backup", layer_id);
  }
  return header;
}

int write_header(os::File& map, MapHeader header) {
  header.checksum = checksum_of(header);
  return map.write_bytes(0, bytes_of(header));
}

int read_page(os::File& map, const MapHeader& header, std::uint64_t index, TablePage& page,
              os::Wait wait) {
  const std::uint64_t offset = header.table_offset + index * kPageBytes;
  if (const int cause = map.read_bytes(offset, bytes_of(page), wait)) {
    return cause == ENODATA ? EBADMSG : cause;
  }
  if (page.checksum != checksum_of(bytes_of(page), header.generation, offset) || page.count == 0 ||
      page.count > kExtentsPerPage) {
    return EBADMSG;
  }
  BlockIndex previous_end = 0;
  for (const StoredExtent& stored : page.extents()) {
    if (!is_valid(stored) || stored.first < previous_end) return EBADMSG;
    previous_end = stored.end();
  }
  return 0;
}

int TableWriter::add(const Extent& extent) {
  if (extent.state == BlockState::inherited) return 0;
  (extent.state == BlockState::data ? header_.data_blocks : header_.zero_blocks) += extent.count();
  if (header_.extents == 0) header_.first_block = extent.first;
  header_.end_block = extent.end;

  if (page_.count > 0) {
    StoredExtent& last = page_.slots[page_.count - 1];
    if (last.end() == extent.first && last.extent().state == extent.state) {
      last = StoredExtent::of({last.first, extent.end, extent.state});
      return 0;
    }
  }
  if (page_.count == kExtentsPerPage) {
    if (const int cause = finish()) return cause;
  }
  page_.slots[page_.count++] = StoredExtent::of(extent);
  ++header_.extents;
  return 0;
}

int TableWriter::finish() {
  if (page_.count == 0) return 0;
  if (header_.log_offset() > limit_) return EOVERFLOW;
  const std::uint64_t offset = header_.log_offset() - kPageBytes;
  page_.checksum = checksum_of(bytes_of(page_), header_.generation, offset);
  const int cause = map_.write_bytes(offset, bytes_of(page_));
  page_ = {};
  return cause;
}

std::vector<std::byte> encode_record(std::span<const StoredExtent> changes,
                                     std::uint64_t generation, std::uint64_t offset) {
  std::vector<std::byte> record(record_bytes(changes.size()));
  RecordHeader head{0, generation, changes.size()};
  std::memcpy(record.data(), &head, sizeof head);
  std::ranges::copy(std::as_bytes(changes), record.begin() + sizeof head);
  head.checksum = checksum_of(record, generation, offset);
  std::memcpy(record.data(), &head, sizeof head);
  return record;
}

int replay_map(os::File& map, const MapHeader& header,
               const std::function<int(const Extent&)>& apply) {
  TablePage page{};
  for (std::uint64_t index = 0; index < header.pages(); ++index) {
    if (const int cause = read_page(map, header, index, page, os::Wait::as_needed)) return cause;
    for (const StoredExtent& stored : page.extents()) {
      if (const int cause = apply(stored.extent())) return cause;
    }
  }
  return replay_log(map, header, apply);
}

}  // namespace lamella::block
