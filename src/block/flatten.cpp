#include "block/flatten.h"

#include <limits>

#include "os/error.h"

namespace lamella::block {
namespace {

// A stack no deeper than this is not worth a second copy of any byte.
constexpr std::size_t kShallowDepth = 16;
// Once that is paid for: with the live one, as many layers as the window cache maps side by side.
constexpr std::size_t kFlattenedDepth = 7;
// Written back at a time, so that no backlog builds up in front of the guests' own I/O.
constexpr BlockIndex kSliceBlocks = blocks_for(std::uint64_t{8} << 20);

constexpr std::string_view kAction = "cannot merge layers";

}  // namespace

std::optional<std::size_t> first_to_merge(std::span<const std::uint64_t> data_bytes,
                                          bool merged_before) {
  if (data_bytes.size() <= (merged_before ? kFlattenedDepth : kShallowDepth)) return std::nullopt;
  std::optional<std::size_t> first;
  std::uint64_t above = 0;
  for (std::size_t i = data_bytes.size() - 1; i > 0; --i) {
    const std::uint64_t weight = data_bytes[i] + kBlockBytes;  // A layer of zeros weighs something.
    if (weight <= above) first = i;
    above += weight;
  }
  return first;
}

void merge_layers(const FrozenLayers& layers, const Layer& target, const Progress& progress) {
  const Stack stack{std::make_shared<const FrozenLayers>(layers)};
  StackWalker walker{stack};
  TableWriter table{*target.map, MapHeader{}.generation + 1, kPageBytes,
                    std::numeric_limits<std::uint64_t>::max()};
  BlockIndex written_back = 0;
  for (BlockIndex at = 0; at < kMostBlocks;) {
    OwnedRun run;
    check(walker.run_at(at, kMostBlocks, run), kAction);
    if (run.owner != nullptr) {
      run.extent.end = std::min(run.extent.end, at + kSliceBlocks);
      check(target.data->copy_from(*run.owner->data, start_of(at), start_of(run.extent.count())),
            kAction);
    }
    check(table.add(run.extent), kAction);
    at = run.extent.end;

    const BlockIndex copied = table.header().data_blocks;
    if (copied - written_back < kSliceBlocks) continue;
    check(target.data->write_back(0, start_of(at)), kAction);
    written_back = copied;
    progress(start_of(copied), 0);
  }

  // Nothing refers to the layer yet, so the order of these does not matter.
  check(table.finish(), kAction);
  MapHeader header = table.header();
  header.sealed = 1;
  check(write_header(*target.map, header), kAction);
  check(target.data->sync(), kAction);
  check(target.map->sync(), kAction);
}

}  // namespace lamella::block
