// A file system as a value, which knows what is durable and what a power cut may make of the rest.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

namespace lamella::crash {

using Random = std::mt19937_64;
using NodeId = std::uint32_t;
inline constexpr NodeId kNoNode = 0;
inline constexpr NodeId kTopNode = 1;

inline constexpr std::size_t kPageBytes = 4096;
inline constexpr std::size_t kSectorBytes = 512;
using Page = std::array<char, kPageBytes>;
inline constexpr Page kZeroPage{};

// Copies share their pages.
struct Bytes {
  std::uint64_t size = 0;
  // Null for a hole.
  std::vector<std::shared_ptr<const Page>> pages;

  const Page& page(std::size_t index) const;
  void resize(std::uint64_t bytes);
};

using Entries = std::map<std::string, NodeId>;

struct Event {
  enum class Kind : std::uint8_t {
    make_file,
    make_directory,
    write,
    resize,
    change_entries,
    sync,
    failed_sync,
    drop_cache,
    // No I/O: the promises change here.
    mark,
  };

  Kind kind = Kind::mark;
  NodeId node = kNoNode;
  // An offset, a size, the seed for a failed sync, or the number of a mark.
  std::uint64_t number = 0;
  // What is written, or the name of a synced file.
  std::string text;
  // They change together or not at all. kNoNode removes one.
  Entries entries;
  // The return addresses of a sync or a rename, if those are asked for.
  std::vector<void*> callers;
};

class FileSystem {
 public:
  // A write to some sectors of one page, or without sectors a new size.
  struct Change {
    std::uint64_t size = 0;
    std::size_t index = 0;
    std::shared_ptr<const Page> page;
    unsigned sectors = 0;
  };

  struct Node {
    bool is_directory = false;
    // Until its own first sync, a power cut may take it even from a synced directory.
    bool lasts = false;
    Bytes bytes;
    Bytes durable_bytes;
    std::vector<Change> changes;
    Entries entries;
    Entries durable_entries;
    std::vector<Entries> entry_changes;
    // How many of the changes a skipped sync should have made durable.
    std::optional<std::size_t> owed;

    bool is_clean() const { return lasts && changes.empty() && entry_changes.empty(); }
  };

  // With these empty directories at the top.
  explicit FileSystem(const std::vector<std::string>& directories = {});

  const Node& node(NodeId id) const { return nodes_.at(id); }
  void apply(const Event& event);
  // In place of applying a sync.
  void skip_sync(NodeId id);

  // Each file and directory loses all that was not synced, none, the end, or any part of it.
  FileSystem after_power_cut(Random& random) const;
  // The same, but only what skipped syncs left behind is at risk. None if there is no such thing.
  std::optional<FileSystem> after_losing_what_is_owed(Random& random) const;

 private:
  class Cut;

  std::map<NodeId, Node> nodes_;
};

}  // namespace lamella::crash
