#include "host/checksums.h"

#include <fcntl.h>

#include <algorithm>
#include <map>

#include "os/posix_storage.h"

namespace lamella::host {
namespace {

using block::Extent;

// What cannot be read gets sums that no block has.
std::vector<block::Sum> sums_of(const block::FrozenLayer& layer, const Extent& extent,
                                std::vector<std::byte>& buffer, int& cause) {
  buffer.resize(block::start_of(extent.count()));
  std::vector<block::Sum> sums(extent.count());
  cause = layer.data->read_bytes(block::start_of(extent.first), buffer);
  for (std::size_t i = 0; i < sums.size() && cause == 0; ++i) {
    sums[i] = block::sum_of(std::span{buffer}.subspan(block::start_of(i), block::kBlockBytes));
  }
  return sums;
}

}  // namespace

void hash_layer(Host& host, LayerId id, const Progress& progress) {
  // A second, slower hashing would replace a file in which an eviction has since cleared sums.
  const auto guard = host.locks.lock({fmt::format("sums of {}", static_cast<std::uint64_t>(id))});
  if (std::filesystem::exists(host.layers.sums_path(id))) return;
  std::shared_ptr<const block::FrozenLayer> layer;
  {
    auto transaction = host.catalog.begin();
    const auto record = transaction.find_layer(id);
    if (!record || record->lazy) return;
    layer = host.layers.load_frozen(*record);
  }

  os::PendingFile pending{host.layers.sums_path(id), 0600};
  block::SumsFile file{os::make_posix_file(os::duplicate(pending.fd())), layer->id};
  std::vector<std::byte> buffer;
  block::DataBlocks{layer}.for_each(
      0, block::kMostBlocks, [&](const Extent& extent, std::uint64_t ordinal) {
        int cause = 0;
        file.write(ordinal, sums_of(*layer, extent, buffer, cause));
        if (cause != 0) throw system_failure(cause, fmt::format("cannot read layer {}", layer->id));
        progress(block::start_of(ordinal + extent.count()),
                 block::start_of(layer->header().data_blocks));
      });
  pending.commit();
  if (!host.catalog.begin().find_layer(id)) host.layers.remove({id});
}

void inherit_sums(const Host& host, const block::FrozenLayers& sources, LayerId merged) {
  std::map<const block::Layer*, std::pair<block::DataBlocks, std::unique_ptr<block::SumsFile>>>
      known;
  for (const auto& source : sources)
    known.try_emplace(source.get(), source, open_sums(host, LayerId{source->id}));
  const auto copy = host.layers.load_bare(merged);
  os::PendingFile pending{host.layers.sums_path(merged), 0600};
  block::SumsFile file{os::make_posix_file(os::duplicate(pending.fd())), copy->id};

  const block::Stack stack{std::make_shared<const block::FrozenLayers>(sources)};
  block::StackWalker walker{stack};
  std::vector<std::byte> buffer;
  std::uint64_t written = 0;
  for (block::OwnedRun run; run.extent.end < block::kMostBlocks;) {
    check(walker.run_at(run.extent.end, block::kMostBlocks, run), "cannot read a layer's map");
    if (run.owner == nullptr) continue;
    const auto& source = known.at(run.owner);
    source.first.for_each(
        run.extent.first, run.extent.end, [&](const Extent& extent, std::uint64_t ordinal) {
          auto sums = source.second ? source.second->read(ordinal, extent.count())
                                    : std::vector<block::Sum>(extent.count());
          // Too young to have any, or fetched only for this merge.
          if (std::ranges::count(sums, 0) > 0) {
            int cause = 0;
            const auto fresh = sums_of(*copy, extent, buffer, cause);
            check(cause, "cannot read a merged layer");
            std::ranges::transform(sums, fresh, sums.begin(),
                                   [](auto old, auto now) { return old != 0 ? old : now; });
          }
          file.write(std::exchange(written, written + sums.size()), sums);
        });
  }
  pending.commit();
}

std::unique_ptr<block::SumsFile> open_sums(const Host& host, LayerId id) {
  if (!std::filesystem::exists(host.layers.sums_path(id))) return nullptr;
  return std::make_unique<block::SumsFile>(
      os::make_posix_file(os::open_file(host.layers.sums_path(id), O_RDONLY)),
      static_cast<std::uint64_t>(id));
}

std::vector<Extent> damaged_blocks(Host& host, LayerId id, const Progress& progress) {
  const block::DataBlocks blocks{host.layers.load_bare(id)};
  const auto file = open_sums(host, id);
  const auto record = host.catalog.begin().find_layer(id);
  std::vector<Extent> damaged;
  if (!file || !record) return damaged;
  std::vector<std::byte> buffer;
  blocks.for_each(0, block::kMostBlocks, [&](const Extent& extent, std::uint64_t ordinal) {
    const auto expected = file->read(ordinal, extent.count());
    if (record->lazy && std::ranges::none_of(expected, std::identity{})) return;
    int cause = 0;
    const auto found = sums_of(blocks.layer(), extent, buffer, cause);
    progress(block::start_of(ordinal + extent.count()),
             block::start_of(blocks.layer().header().data_blocks));
    if (found == expected) return;
    // An eviction may have come between the two reads.
    const auto still = file->read(ordinal, extent.count());
    for (std::size_t i = 0; i < expected.size(); ++i) {
      if (expected[i] == 0 || still[i] != expected[i] || found[i] == expected[i]) continue;
      const block::BlockIndex block = extent.first + i;
      if (damaged.empty() || damaged.back().end != block)
        damaged.push_back({block, block, block::BlockState::data});
      ++damaged.back().end;
    }
  });
  return damaged;
}

}  // namespace lamella::host
