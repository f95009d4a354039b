#pragma once
#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace lamella::host {

// Makes operations on one name take turns, while those on others go on. An operation takes all its
// names at once, and before any transaction, so it cannot deadlock.
class NameLocks {
  struct Unlock {
    std::vector<std::string> names;

    void operator()(NameLocks* locks) const {
      const std::scoped_lock lock{locks->mutex_};
      for (const auto& name : names) locks->taken_.erase(name);
      locks->released_.notify_all();
    }
  };

 public:
  using Guard = std::unique_ptr<NameLocks, Unlock>;

  [[nodiscard]] Guard lock(std::vector<std::string> names) {
    std::unique_lock lock{mutex_};
    released_.wait(lock, [&] {
      return std::ranges::none_of(names, [&](const auto& name) { return taken_.contains(name); });
    });
    taken_.insert(names.begin(), names.end());
    return {this, Unlock{std::move(names)}};
  }

  // Null if the name is taken.
  [[nodiscard]] Guard try_lock(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    return {taken_.insert(name).second ? this : nullptr, Unlock{{name}}};
  }

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  std::set<std::string> taken_;
};

}  // namespace lamella::host
