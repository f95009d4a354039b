#include "unit/crash/file_system.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace lamella::crash {
namespace {

using Change = FileSystem::Change;
using Node = FileSystem::Node;

constexpr unsigned kAllSectors = 0xff;

std::shared_ptr<const Page> shared_unless_zero(const Page& page) {
  return page == kZeroPage ? nullptr : std::make_shared<const Page>(page);
}

// What becomes of one node's unsynced changes. Those past the ones at risk are kept.
class Fate {
 public:
  Fate(Random& random, std::size_t at_risk, bool must_lose)
      : random_(random),
        at_risk_(at_risk),
        kind_(static_cast<Kind>(random() % (must_lose ? 2 : 4))),
        kept_(kind_ == Kind::lose_end ? random() % (at_risk + 1) : 0) {}

  // Of the change with that index. One that cannot tear goes by the first.
  unsigned kept_sectors(std::size_t index) {
    if (index >= at_risk_ || index < kept_ || kind_ == Kind::keep_all) return kAllSectors;
    if (kind_ != Kind::lose_any) return 0;
    return std::array{0U, kAllSectors,
                      static_cast<unsigned>(random_()) & kAllSectors}[random_() % 3];
  }
  bool keeps(std::size_t index) { return (kept_sectors(index) & 1) != 0; }

 private:
  enum class Kind : std::uint8_t { lose_all, lose_any, lose_end, keep_all };

  Random& random_;
  std::size_t at_risk_;
  Kind kind_;
  std::size_t kept_;
};

void put_sectors(Bytes& bytes, const Change& change, unsigned sectors) {
  bytes.resize(std::max(bytes.size, change.size));
  if (sectors == kAllSectors) {
    bytes.pages[change.index] = change.page;
    return;
  }
  Page page = bytes.page(change.index);
  const Page& source = change.page ? *change.page : kZeroPage;
  for (std::size_t at = 0; at < kPageBytes; at += kSectorBytes, sectors >>= 1) {
    if ((sectors & 1) != 0) std::memcpy(&page[at], &source[at], kSectorBytes);
  }
  bytes.pages[change.index] = shared_unless_zero(page);
}

Bytes written_back(const Node& node) {
  Bytes bytes = node.durable_bytes;
  for (const Change& change : node.changes) {
    change.sectors == 0 ? bytes.resize(change.size) : put_sectors(bytes, change, kAllSectors);
  }
  return bytes;
}

Bytes torn(const Node& node, Fate& fate) {
  Bytes bytes = node.durable_bytes;
  for (std::size_t i = 0; i < node.changes.size(); ++i) {
    const Change& change = node.changes[i];
    const unsigned kept = fate.kept_sectors(i) & change.sectors;
    if (kept != 0) {
      put_sectors(bytes, change, kept);
    } else if (fate.keeps(i)) {
      // A file may also have grown without its new bytes.
      bytes.resize(change.sectors == 0 ? change.size : std::max(bytes.size, change.size));
    }
  }
  return bytes;
}

void change_entries(Entries& entries, const Entries& changes) {
  for (const auto& [name, id] : changes) {
    entries[name] = id;
    if (id == kNoNode) entries.erase(name);
  }
}

void write_to(Node& node, std::uint64_t at, std::string_view text) {
  node.bytes.resize(std::max(node.bytes.size, at + text.size()));
  while (!text.empty()) {
    const std::size_t index = at / kPageBytes;
    const std::size_t within = at % kPageBytes;
    Page page = node.bytes.page(index);
    const std::size_t count = text.copy(&page[within], kPageBytes - within);
    const std::size_t end = (within + count + kSectorBytes - 1) / kSectorBytes;
    node.bytes.pages[index] = shared_unless_zero(page);
    node.changes.push_back({std::min(node.bytes.size, index * kPageBytes + end * kSectorBytes),
                            index, node.bytes.pages[index],
                            (1U << end) - (1U << within / kSectorBytes)});
    text.remove_prefix(count);
    at += count;
  }
}

void sync_node(Node& node) {
  node.durable_bytes = written_back(node);
  node.durable_entries = node.entries;
  node.changes.clear();
  node.entry_changes.clear();
  node.lasts = true;
  node.owed.reset();
}

// As on Linux: the pages stay cached but count as clean, so that no later sync writes them.
void fail_sync(Node& node, std::uint64_t seed) {
  Random random{seed};
  Fate fate{random, node.changes.size(), false};
  node.durable_bytes = torn(node, fate);
  node.changes = {{node.bytes.size}};
}

}  // namespace

const Page& Bytes::page(std::size_t index) const {
  return index < pages.size() && pages[index] ? *pages[index] : kZeroPage;
}

void Bytes::resize(std::uint64_t bytes) {
  pages.resize((bytes + kPageBytes - 1) / kPageBytes);
  if (std::exchange(size, bytes) <= bytes || bytes % kPageBytes == 0) return;
  Page last = page(pages.size() - 1);
  std::fill(last.begin() + bytes % kPageBytes, last.end(), 0);
  pages.back() = shared_unless_zero(last);
}

FileSystem::FileSystem(const std::vector<std::string>& directories) {
  Node& top = nodes_[kTopNode] = {.is_directory = true};
  for (const std::string& name : directories) {
    const NodeId id = top.entries[name] = nodes_.rbegin()->first + 1;
    nodes_[id] = {.is_directory = true, .lasts = true};
  }
  sync_node(top);
}

void FileSystem::apply(const Event& event) {
  if (event.kind == Event::Kind::mark) return;
  Node& node = nodes_[event.node];
  switch (event.kind) {
    case Event::Kind::make_directory:
      node.is_directory = true;
      break;
    case Event::Kind::write:
      write_to(node, event.number, event.text);
      break;
    case Event::Kind::resize:
      node.bytes.resize(event.number);
      node.changes.push_back({event.number});
      break;
    case Event::Kind::change_entries:
      change_entries(node.entries, event.entries);
      node.entry_changes.push_back(event.entries);
      break;
    case Event::Kind::sync:
      sync_node(node);
      break;
    case Event::Kind::failed_sync:
      if (!node.is_directory) fail_sync(node, event.number);
      break;
    case Event::Kind::drop_cache:
      node.bytes = written_back(node);
      break;
    default:
      break;
  }
}

void FileSystem::skip_sync(NodeId id) {
  Node& node = nodes_.at(id);
  if (!node.is_clean()) node.owed = node.changes.size() + node.entry_changes.size();
}

class FileSystem::Cut {
 public:
  Cut(const FileSystem& before, Random& random, bool only_owed) : before_(before), random_(random) {
    after.nodes_.clear();
    carry_over(kTopNode, only_owed);
  }

  FileSystem after;
  bool met_debt = false;

 private:
  // False if the node is lost.
  bool carry_over(NodeId id, bool only_owed) {
    if (after.nodes_.contains(id)) return true;
    const Node& old = before_.node(id);
    met_debt = met_debt || old.owed;
    if (!old.lasts && (!only_owed || old.owed) && random_() % 3 == 0) return false;

    const std::size_t changes = old.changes.size() + old.entry_changes.size();
    Fate fate{random_, only_owed ? old.owed.value_or(0) : changes, only_owed};
    Node node{.is_directory = old.is_directory, .lasts = true, .entries = old.durable_entries};
    node.bytes = node.durable_bytes = torn(old, fate);
    for (std::size_t i = 0; i < old.entry_changes.size(); ++i) {
      if (fate.keeps(i)) change_entries(node.entries, old.entry_changes[i]);
    }
    // A directory that comes back brings along whatever was never synced in it.
    std::erase_if(node.entries, [&](const auto& entry) {
      return !carry_over(entry.second, only_owed && old.entries.contains(entry.first));
    });
    node.durable_entries = node.entries;
    after.nodes_[id] = std::move(node);
    return true;
  }

  const FileSystem& before_;
  Random& random_;
};

FileSystem FileSystem::after_power_cut(Random& random) const {
  return Cut{*this, random, false}.after;
}

std::optional<FileSystem> FileSystem::after_losing_what_is_owed(Random& random) const {
  if (std::ranges::none_of(nodes_, [](const auto& one) { return one.second.owed.has_value(); })) {
    return std::nullopt;
  }
  Cut cut{*this, random, true};
  return cut.met_debt ? std::optional{std::move(cut.after)} : std::nullopt;
}

}  // namespace lamella::crash
