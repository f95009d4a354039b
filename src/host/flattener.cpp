#include "host/flattener.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <numeric>

#include "block/flatten.h"
#include "host/host.h"

namespace lamella::host {
namespace {

// A merge is a luxury, so it never takes more than this share of the host's free space.
constexpr std::uint64_t kShareOfFreeSpace = 4;

std::vector<catalog::FrozenLayer> stack_beneath(catalog::Transaction& transaction,
                                                const Attachment& attachment) {
  if (attachment.snapshot) return transaction.stack_of(attachment.snapshot);
  const auto disk = transaction.find_disk(attachment.name);
  return transaction.stack_of(disk ? disk->parent : std::nullopt);
}

// Returns whether it made a merged layer. It takes no name's lock, so it holds up nothing.
bool merge_top(Host& host, const Attachment& attachment, const std::stop_token& stop) {
  const auto stack = [&] {
    auto transaction = host.catalog.begin();
    return stack_beneath(transaction, attachment);
  }();
  std::vector<std::uint64_t> sizes;
  sizes.reserve(stack.size());
  for (const auto& layer : stack) sizes.push_back(layer.data_bytes);
  const auto first =
      block::first_to_merge(sizes, std::ranges::any_of(stack, &catalog::FrozenLayer::merged));
  if (!first) return false;

  const auto top = std::span{stack}.subspan(*first);
  const std::uint64_t most_bytes = std::reduce(&sizes[*first], sizes.data() + sizes.size());
  if (most_bytes > std::filesystem::space(host.root.path()).available / kShareOfFreeSpace) {
    return false;
  }
  LayerFiles::NewLayer merged{host.layers};
  block::merge_layers(host.layers.load_frozen(top), host.layers.load_new(merged),
                      [&](std::uint64_t, std::uint64_t) {
                        if (stop.stop_requested())
                          fail(ErrorCode::cancelled, "the daemon is ending");
                      });
  const auto record = host.layers.describe(merged.id()).value();

  auto transaction = host.catalog.begin();
  if (!transaction.add_merged_layer(record, top.front().id, top.back().id)) return false;
  transaction.drop_unused_merged_layers();
  merged.keep();
  transaction.commit();
  return true;
}

// The worker may be deeper than the catalog, also after a merge that was made for another disk.
void restack(Host& host, const Attachment& attachment) {
  const auto guard = host.locks.lock({attachment.name});
  if (!host.workers.state_of(attachment)) return;
  auto [client, status] = host.workers.connect(attachment);
  std::vector<LayerFiles::Descriptors> files;
  {
    auto transaction = host.catalog.begin();
    // After an interrupted snapshot the worker may have a layer that the catalog's stack lacks.
    const auto disk = transaction.find_disk(attachment.name);
    if (disk && disk->next_layer) return;
    const auto stack = stack_beneath(transaction, attachment);
    if (status.frozen_layers <= stack.size()) return;
    files = host.layers.frozen_descriptors(stack);
  }
  Workers::stage(client, files);
  client.call({.command = worker::Command::restack}, {}, worker::Client::kPrompt);
}

}  // namespace

void Flattener::consider(const std::string& name) {
  const std::scoped_lock lock{mutex_};
  names_.insert(name);
  wanted_.notify_one();
}

void Flattener::run(const std::stop_token& stop) {
  std::unique_lock lock{mutex_};
  std::string name;
  while (wanted_.wait(lock, stop, [this] { return !names_.empty(); }) && !stop.stop_requested()) {
    // In turn, so that a disk that is snapshotted all the time starves no other.
    const auto next = names_.upper_bound(name);
    name = names_.extract(next != names_.end() ? next : names_.begin()).value();
    lock.unlock();
    try {
      const auto attachments = host_.catalog.begin().attachments_of(name);
      for (const Attachment& attachment : attachments) {
        if (merge_top(host_, attachment, stop)) consider(name);
        restack(host_, attachment);
      }
    } catch (const std::exception& error) {
      spdlog::warn("did not flatten '{}': {}", name, error.what());
    }
    lock.lock();
  }
}

}  // namespace lamella::host
