#include "store/backends/directory.h"

#include <xxhash.h>

#include <atomic>
#include <limits>
#include <utility>
#include <vector>

#include "os/printable.h"
#include "store/backends/attempts.h"
#include "store/backends/keys.h"
#include "store/backends/store_directory.h"

namespace lamella::store::backends {
namespace {

using LockMode = StoreDirectory::LockMode;

// Locks are held for moments.
constexpr std::chrono::milliseconds kFirstDirectoryPause{1};
constexpr std::chrono::minutes kSweepInterval{10};
constexpr ByteRange kWholeObject{0, std::numeric_limits<std::uint64_t>::max()};

// Of the bytes, since inode numbers are reused and times are coarse.
Version version_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

// False if the condition failed.
bool place(const StoreDirectory& store, StoreDirectory::Staged& staged, const std::string& key,
           const Condition& condition) {
  if (condition.kind == Condition::Kind::absent) return staged.link_as(key);
  const os::Fd held = store.lock(parent_of(key), LockMode::exclusive);
  if (condition.kind == Condition::Kind::unchanged) {
    const auto current = store.read(key, kWholeObject);
    if (!current || version_of(*current) != condition.version) return false;
  }
  staged.rename_to(key);
  return true;
}

class DirectoryBackend final : public Backend {
 public:
  explicit DirectoryBackend(os::Path path) : path_(std::move(path)) {}

  std::optional<Object> get(const std::string& key, std::uint64_t max_bytes,
                            const Timeout& timeout) override {
    auto bytes = look_up(key, timeout, [&](const StoreDirectory& store) {
      const auto info = store.status_of(key);
      if (info && S_ISREG(info->st_mode) && std::cmp_greater(info->st_size, max_bytes)) {
        fail_oversized(place_of(key), max_bytes);
      }
      return store.read(key, {0, std::max(max_bytes, max_bytes + 1)});
    });
    if (!bytes) return std::nullopt;
    if (bytes->size() > max_bytes) fail_oversized(place_of(key), max_bytes);
    Version version = version_of(*bytes);
    return Object{std::move(*bytes), std::move(version)};
  }

  std::optional<std::string> get_range(const std::string& key, ByteRange range,
                                       const Timeout& timeout) override {
    return look_up(key, timeout,
                   [&](const StoreDirectory& store) { return store.read(key, range); });
  }

  bool exists(const std::string& key, const Timeout& timeout) override {
    return get_range(key, {}, timeout).has_value();
  }

  std::optional<Version> put(const std::string& key, std::string_view bytes,
                             const Condition& condition, const Timeout& timeout) override {
    check_key(key);
    Attempts attempts = start("write", key, timeout);
    const bool founds = (key == kFormatKey || key.starts_with(kProbesDirectory)) &&
                        condition.kind == Condition::Kind::absent;
    bool placed = false;
    attempts.run([&] {
      const StoreDirectory store =
          founds && !seen_ ? StoreDirectory::create(path_, attempts.action()) : enter(attempts);
      seen_ = true;
      if (!placed) {
        sweep_if_due(store);
        StoreDirectory::Staged staged{store, bytes};
        placed = place(store, staged, key, condition);
      }
      // Even if the key was taken: the caller may rely on an object whose writer has yet to sync.
      store.sync_upwards(parent_of(key));
      confirm(store);
    });
    return placed ? std::optional{version_of(bytes)} : std::nullopt;
  }

  void remove(const std::string& key, const Timeout& timeout) override {
    check_key(key);
    Attempts attempts = start("remove", key, timeout);
    attempts.run([&] {
      const StoreDirectory store = enter(attempts);
      sweep_if_due(store);
      store.remove(key);
      confirm(store);
    });
  }

  void list(const std::string& prefix, const std::function<void(const Listed&)>& visit,
            const Timeout& timeout) override {
    check_prefix(prefix);
    // What a crashed put left shows in no listing, so whoever lists in order to delete would miss
    // it.
    Attempts attempts = start("list", prefix, timeout);
    attempts.run([&] { enter(attempts).sweep_staging(); });
    walk(prefix, visit, timeout);
  }

  std::string place_of(const std::string& key) const override {
    return printable(key.empty() ? path_.native() : (path_ / key).native());
  }

 private:
  struct Entries {
    std::vector<Listed> objects;
    std::vector<std::string> directories;
  };

  Attempts start(std::string_view verb, const std::string& key, const Timeout& timeout) const {
    return {timeout, fmt::format("{} {}", verb, place_of(key)), kFirstDirectoryPause};
  }

  [[noreturn]] void fail_vanished() const {
    throw TransientError(
        format_error("there is no store at {}; mount its file system", place_of("")));
  }

  void confirm(const StoreDirectory& store) const {
    if (!store.is_present()) fail_vanished();
  }

  StoreDirectory enter(const Attempts& attempts) {
    auto store = StoreDirectory::find(path_, attempts.action());
    if (!store) fail_vanished();
    seen_ = true;
    return std::move(*store);
  }

  template <typename Read>
  std::optional<std::string> look_up(const std::string& key, const Timeout& timeout, Read read) {
    check_key(key);
    Attempts attempts = start("read", key, timeout);
    return attempts.run([&]() -> std::optional<std::string> {
      if (key == kFormatKey && !seen_ && !StoreDirectory::find(path_, attempts.action())) return {};
      const StoreDirectory store = enter(attempts);
      auto bytes = read(store);
      if (!bytes) confirm(store);
      return bytes;
    });
  }

  Entries entries_of(const StoreDirectory& store, const std::string& prefix) const {
    const std::string directory = prefix.substr(0, prefix.rfind('/') + 1);
    std::vector<std::string> names;
    {
      const os::Fd held = store.lock(directory, LockMode::shared);
      names = store.names_in(directory);
    }
    // A writer may have died before its sync. The caller may build on a pack that it sees, or
    // collect what a ref that it misses stood for.
    if (store.is_writable()) store.sync(directory);
    Entries entries;
    for (const std::string& name : names) {
      const std::string key = directory + name;
      const auto info =
          is_key(name) && key.starts_with(prefix) ? store.status_of(key) : std::nullopt;
      if (info && S_ISDIR(info->st_mode)) entries.directories.push_back(key + '/');
      if (info && S_ISREG(info->st_mode)) {
        entries.objects.push_back({key, static_cast<std::uint64_t>(info->st_size), info->st_mtime});
      }
    }
    confirm(store);
    return entries;
  }

  void walk(const std::string& prefix, const std::function<void(const Listed&)>& visit,
            const Timeout& timeout) {
    Attempts attempts = start("list", prefix, timeout);
    const Entries entries = attempts.run([&] { return entries_of(enter(attempts), prefix); });
    for (const Listed& object : entries.objects) visit(object);
    for (const std::string& inner : entries.directories) walk(inner, visit, timeout);
  }

  void sweep_if_due(const StoreDirectory& store) {
    const auto now = Attempts::Clock::now();
    auto due = next_sweep_.load();
    if (now >= due && next_sweep_.compare_exchange_strong(due, now + kSweepInterval)) {
      store.sweep_staging();
    }
  }

  const os::Path path_;
  std::atomic<bool> seen_ = false;
  std::atomic<Attempts::Clock::time_point> next_sweep_{Attempts::Clock::time_point::min()};
};

}  // namespace

std::unique_ptr<Backend> open_directory(const os::Path& path) {
  return std::make_unique<DirectoryBackend>(path);
}

}  // namespace lamella::store::backends
