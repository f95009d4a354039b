#include "unit/store/shared_store.h"

#include <algorithm>
#include <thread>

#include "store/documents.h"

namespace lamella::test {
namespace {

using store::Timeout;

class SharedBackend final : public store::Backend {
 public:
  SharedBackend(SharedStore& shared, Turns* turns, Fate& fate)
      : shared_(shared), turns_(turns), fate_(fate) {}

  std::optional<store::Object> get(const std::string& key, std::uint64_t, const Timeout&) override {
    return call(false, [&]() -> std::optional<store::Object> {
      const auto found = shared_.objects.find(key);
      if (found == shared_.objects.end()) return std::nullopt;
      std::string bytes = found->second.bytes;
      if (shared_.sabotage == Sabotage::hide_pins && key.starts_with(store::kPinsDirectory)) {
        bytes = encode(store::PinList{});
      }
      if (shared_.sabotage == Sabotage::hide_condemned && key == store::kCollectionKey) {
        bytes = encode(store::Collection{store::decode_collection(bytes).collector});
      }
      return store::Object{bytes, std::to_string(found->second.version)};
    });
  }

  std::optional<std::string> get_range(const std::string& key, store::ByteRange range,
                                       const Timeout& timeout) override {
    const auto object = get(key, 0, timeout);
    if (!object) return std::nullopt;
    return object->bytes.substr(std::min(range.offset, object->bytes.size()), range.length);
  }

  bool exists(const std::string& key, const Timeout& timeout) override {
    return get(key, 0, timeout).has_value();
  }

  std::optional<store::Version> put(const std::string& key, std::string_view bytes,
                                    const store::Condition& condition, const Timeout&) override {
    const auto effect = [&shared = shared_, key, bytes = std::string{bytes},
                         condition]() -> std::optional<store::Version> {
      using Kind = store::Condition::Kind;
      const auto found = shared.objects.find(key);
      const bool there = found != shared.objects.end();
      if ((condition.kind == Kind::absent && there) ||
          (condition.kind == Kind::unchanged &&
           (!there || std::to_string(found->second.version) != condition.version))) {
        return std::nullopt;
      }
      const std::uint64_t version = ++shared.writes;
      shared.objects[key] = {bytes, version, there ? found->second.born : version};
      return std::to_string(version);
    };
    const bool is_ref = key.starts_with(store::kRefsDirectory);
    if (is_ref && fate_.moments_until_crash == 0) fate_.late_write = effect;
    return call(is_ref, effect);
  }

  void remove(const std::string& key, const Timeout&) override {
    call(true, [&] {
      shared_.deletions += key.starts_with(store::kRefsDirectory) ? 0 : 1;
      return shared_.objects.erase(key);
    });
  }

  // In pages, between which others may add and delete.
  void list(const std::string& prefix, const std::function<void(const store::Listed&)>& visit,
            const Timeout&) override {
    constexpr std::size_t kPageKeys = 40;
    if (shared_.sabotage == Sabotage::hide_intents && prefix == store::kIntentsDirectory) return;
    const auto keys = call(false, [&] {
      std::map<std::uint64_t, std::string> by_birth;
      for (const auto& [key, entry] : shared_.objects) {
        if (key.starts_with(prefix)) by_birth.emplace(entry.born, key);
      }
      return by_birth;
    });
    std::size_t count = 0;
    for (const auto& [born, key] : keys) {
      if (++count % kPageKeys == 0) call(false, [] { return 0; });
      const auto found = shared_.objects.find(key);
      if (found != shared_.objects.end())
        visit({key, found->second.bytes.size(), static_cast<std::int64_t>(born)});
    }
  }

  std::string place_of(const std::string& key) const override { return "shared/" + key; }

 private:
  // A race matters most just before a call that commits to something.
  template <typename Effect>
  std::invoke_result_t<Effect> call(bool commits, const Effect& effect) {
    if (turns_ != nullptr && !fate_.crashed) turns_->yield(commits);
    pass_moment();
    auto result = effect();
    pass_moment();
    return result;
  }

  void pass_moment() {
    if (fate_.moments_until_crash && (*fate_.moments_until_crash)-- == 0) fate_.crashed = true;
    if (fate_.crashed) throw store::Unavailable{"the host has crashed"};
  }

  SharedStore& shared_;
  Turns* turns_;
  Fate& fate_;
};

}  // namespace

void Turns::run(const std::vector<std::function<void()>>& players) {
  players_.assign(players.size(), {});
  current_ = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(players.size());
    for (std::size_t me = 0; me < players.size(); ++me) {
      threads.emplace_back([&, me] {
        std::unique_lock lock{mutex_};
        passed_.wait(lock, [&] { return current_ == me; });
        lock.unlock();
        players[me]();
        lock.lock();
        players_[me].ended = true;
        pass_on();
      });
    }
  }
  players_.clear();
}

void Turns::yield(bool stall) {
  std::unique_lock lock{mutex_};
  if (players_.empty()) return;
  const std::size_t me = current_;
  const bool long_sleep = random_() % (stall ? 6 : 60) == 0;
  players_[me].asleep_until = ++clock_ + random_() % (long_sleep ? 150 : 3);
  pass_on();
  passed_.wait(lock, [&] { return current_ == me; });
}

// To whoever is due first.
void Turns::pass_on() {
  const auto next = std::ranges::min_element(
      players_, {}, [](const Player& one) { return std::pair{one.ended, one.asleep_until}; });
  current_ = static_cast<std::size_t>(next - players_.begin());
  clock_ = std::max(clock_, next->asleep_until);
  passed_.notify_all();
}

std::unique_ptr<store::Backend> connect_to_shared(SharedStore& shared, Turns* turns, Fate& fate) {
  return std::make_unique<SharedBackend>(shared, turns, fate);
}

}  // namespace lamella::test
