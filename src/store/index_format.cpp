#include "store/index_format.h"

#include <algorithm>

#include "store/bytes.h"
#include "store/compression.h"
#include "store/layout.h"
#include "store/pack.h"

namespace lamella::store {
namespace {

constexpr std::string_view kPageMagic = "LAMELIDX";
constexpr std::string_view kPlacesMagic = "LAMELPLC";
constexpr std::size_t kLargestPage = std::size_t{16} << 20;

std::string enveloped(std::string_view magic, std::string_view body) {
  return header_for(magic) + compress(body, Checksum::added);
}

std::string body_of(std::string_view magic, std::string_view bytes) {
  ByteReader reader{bytes};
  read_header(reader, magic);
  return decompress(reader.rest(), kLargestPage);
}

std::vector<IndexExtent> extents_in(std::string_view page) {
  const std::string_view frame = skipped_bytes(page.substr(sizeof(ObjectHeader)));
  if (frame.empty()) return {};
  const std::string body = decompress(frame, kLargestPage);
  auto extents = ByteReader{body}.read_list<IndexExtent>();
  block::BlockIndex end = 0;
  for (const IndexExtent& extent : extents) {
    expect_well_formed(extent.first >= end && extent.end > extent.first && extent.is_data <= 1);
    end = extent.end;
  }
  return extents;
}

}  // namespace

std::uint32_t Places::number_of(const std::string& pack) {
  // It is nearly always the last.
  const auto known = std::find(packs.rbegin(), packs.rend(), pack);
  if (known != packs.rend()) return static_cast<std::uint32_t>(packs.rend() - known - 1);
  packs.push_back(pack);
  return static_cast<std::uint32_t>(packs.size() - 1);
}

std::string encode(const Page& page) {
  std::string body;
  append_list(body, page.children);
  append_list(body, page.frames);
  append_list(body, page.runs);
  if (page.extents.empty()) return enveloped(kPageMagic, body);
  // Hosts that run an earlier release may share the store, and they pass over a skippable frame.
  std::string extents;
  append_list(extents, page.extents);
  return enveloped(kPageMagic, body) + skippable_frame(compress(extents, Checksum::added));
}

Page decode_page(std::string_view bytes) {
  const std::string body = body_of(kPageMagic, bytes);
  ByteReader reader{body};
  Page page{reader.read_list<IndexChild>(), reader.read_list<Hash>(), reader.read_list<IndexRun>(),
            extents_in(bytes)};
  expect_well_formed(reader.rest().empty() && page.children.empty() != page.runs.empty());
  block::BlockIndex end = 0;
  for (const IndexChild& child : page.children) {
    expect_well_formed(child.first >= end && child.end > child.first);
    end = child.end;
  }
  expect_well_formed(page.extents.empty() || page.extents.back().end == end);
  for (const IndexRun& run : page.runs) {
    expect_well_formed(run.first >= end && run.count > 0 && run.end() <= block::kMaxBlocks);
    expect_well_formed(
        run.frame == IndexRun::kZeros ||
        (run.frame < page.frames.size() && std::uint64_t{run.slot} + run.count <= kFrameBlocks));
    end = run.end();
  }
  return page;
}

std::string encode(const Places& places) {
  std::string body;
  append(body, static_cast<std::uint32_t>(places.packs.size()));
  for (const std::string& pack : places.packs) append_list(body, pack);
  append_list(body, places.frames);
  return enveloped(kPlacesMagic, body);
}

Places decode_places(std::string_view bytes) {
  const std::string body = body_of(kPlacesMagic, bytes);
  ByteReader reader{body};
  Places places;
  for (auto count = reader.read<std::uint32_t>(); count > 0; --count) {
    expect_well_formed(is_unit_id(places.packs.emplace_back(reader.read_text())));
  }
  places.frames = reader.read_list<Places::Entry>();
  expect_well_formed(reader.rest().empty());
  for (const Places::Entry& entry : places.frames) {
    expect_well_formed(entry.pack < places.packs.size() && entry.length > 0 &&
                       entry.length <= kLargestFrame);
  }
  return places;
}

std::string encode_extents(std::vector<block::Extent> extents) {
  std::ranges::sort(extents, {}, &block::Extent::first);
  std::string bytes;
  for (auto next = extents.begin(); next != extents.end();) {
    block::Extent merged = *next;
    for (; next != extents.end() && next->first <= merged.end; ++next) {
      merged.end = std::max(merged.end, next->end);
    }
    append(bytes, static_cast<std::uint32_t>(merged.first));
    append(bytes, static_cast<std::uint32_t>(merged.count()));
  }
  return bytes;
}

std::vector<block::Extent> decode_extents(std::string_view bytes) {
  std::vector<block::Extent> extents;
  for (ByteReader reader{bytes}; !reader.rest().empty();) {
    const block::BlockIndex first = reader.read<std::uint32_t>();
    const block::BlockIndex end = first + reader.read<std::uint32_t>();
    expect_well_formed(first < end && end <= block::kMaxBlocks &&
                       (extents.empty() || extents.back().end <= first));
    extents.push_back({first, end, block::BlockState::data});
  }
  return extents;
}

}  // namespace lamella::store
