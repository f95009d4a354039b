#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "os/encoding.h"
#include "os/files.h"
#include "store/cipher.h"
#include "store/collection/collector.h"
#include "store/encrypted_backend.h"
#include "store/key_file.h"
#include "store/keyring.h"
#include "store/layout.h"
#include "store/refs.h"
#include "unit/store/shared_store.h"

namespace lamella::test {
namespace {

using store::kChunkBytes;
using store::kStoredChunkBytes;
using store::SecretKey;

constexpr const char* kCommonPack = "common/packs/a-1";
constexpr const char* kAcmePack = "tenants/acme/packs/a-1";

std::string seeded_bytes(std::size_t size) {
  std::minstd_rand random{static_cast<std::uint32_t>(size + 1)};
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random() >> 8);
  return bytes;
}

std::string ref_of_tenant(const std::string& tenant) {
  return encode(store::Ref{.name = "r", .tenant = tenant, .manifest = "a-2"});
}

class Encryption : public testing::Test {
 protected:
  struct Host {
    Host(Encryption& test, std::vector<std::string> key_files, Turns* turns = nullptr)
        : backend(connect_to_shared(test.shared, turns, fate)),
          keyring(std::make_shared<store::Keyring>(test.format.id, std::move(key_files))) {}

    // Each call starts an operation of its own.
    store::Link link() {
      return {*operations.emplace_back(encrypted(backend, keyring, traffic)), traffic, {}, false};
    }

    Fate fate;
    store::Traffic traffic;
    std::shared_ptr<store::Backend> backend;
    std::shared_ptr<store::Keyring> keyring;
    std::vector<std::shared_ptr<store::Backend>> operations;
  };

  Encryption() { shared.objects[store::kFormatKey].bytes = encode(format); }

  std::string file_with(const std::string& text) const {
    const os::Path path = directory.path() / os::random_hex(8);
    std::ofstream{path} << text;
    return path;
  }
  std::string file_with(const SecretKey& key) const {
    return file_with(to_hex(std::string_view{key.bytes().data(), key.bytes().size()}));
  }
  std::string& stored(const std::string& key) { return shared.objects.at(key).bytes; }

  os::TemporaryDirectory directory;
  SecretKey master = SecretKey::random();
  std::string key_file = file_with(master);
  store::Format format = store::new_format(master);
  SharedStore shared;
  Host one{*this, {key_file}};
  Host two{*this, {key_file}};
};

TEST_F(Encryption, ReadsBackEverySizeAndRangeInOneRequest) {
  const std::vector<std::uint64_t> edges{
      0, 1, kChunkBytes - 1, kChunkBytes, kChunkBytes + 1, 2 * kChunkBytes, 3 * kChunkBytes + 7};
  const store::Link link = one.link();
  for (const std::uint64_t size : edges) {
    const std::string bytes = seeded_bytes(size);
    link.put(kCommonPack, bytes);
    EXPECT_EQ(stored(kCommonPack).size(), store::encrypted_size(size));
    EXPECT_EQ(link.require(kCommonPack), bytes);
    EXPECT_EQ(link.list("common/").at(0).size, size);
    for (const std::uint64_t offset : edges) {
      for (const std::uint64_t length : edges) {
        const std::uint64_t requests = one.traffic.requests;
        EXPECT_EQ(link.require_range(kCommonPack, {offset, length}),
                  bytes.substr(std::min(offset, size), length));
        EXPECT_EQ(one.traffic.requests, requests + 1);
      }
    }
  }
}

TEST_F(Encryption, NeverRepeatsItsKeyStream) {
  std::set<std::string> seen;
  for (Host* host : {&one, &one, &two}) {
    host->link().put(kCommonPack, std::string(4 * kChunkBytes, '\0'));
    for (std::size_t chunk = 0; chunk < 4; ++chunk)
      EXPECT_TRUE(
          seen.insert(stored(kCommonPack).substr(chunk * kStoredChunkBytes + 24, 16)).second);
  }
}

TEST_F(Encryption, AnAlteredObjectReadsAsEmpty) {
  const store::Link link = one.link();
  const std::string key = "common/layers/a-1/boot";
  const std::string bytes = seeded_bytes(2 * kChunkBytes + 50);
  link.put(key, bytes);
  const std::string earlier = stored(key);
  link.put(key, bytes);
  link.put("common/layers/a-2/boot", bytes);
  link.put("tenants/acme/layers/a-1/boot", bytes);
  const std::string sound = stored(key);
  const auto chunk = [&](std::size_t n) {
    return sound.substr(n * kStoredChunkBytes, kStoredChunkBytes);
  };

  std::vector<std::string> altered{bytes,
                                   sound + "x",
                                   chunk(0),
                                   chunk(0) + chunk(1),
                                   chunk(0) + chunk(2),
                                   chunk(1) + chunk(0) + chunk(2),
                                   earlier.substr(0, kStoredChunkBytes) + chunk(1) + chunk(2),
                                   stored("common/layers/a-2/boot"),
                                   stored("tenants/acme/layers/a-1/boot")};
  for (std::size_t at = 2 * kStoredChunkBytes - 20; at < sound.size(); ++at) {
    altered.push_back(sound.substr(0, at));
    altered.emplace_back(sound)[at] ^= 1;
  }
  for (const std::string& other : altered) {
    stored(key) = other;
    ASSERT_EQ(link.require(key), "") << &other - altered.data();
  }
  stored(key) = sound;
  EXPECT_EQ(link.require(key), bytes);
}

TEST_F(Encryption, DamageToAPackStaysInItsChunk) {
  const store::Link link = one.link();
  std::string bytes = seeded_bytes(3 * kChunkBytes);
  link.put(kCommonPack, bytes);
  stored(kCommonPack)[kStoredChunkBytes + 100] ^= 1;
  bytes.replace(kChunkBytes, kChunkBytes, kChunkBytes, '\0');
  EXPECT_EQ(link.require(kCommonPack), bytes);
  EXPECT_EQ(link.require_range(kCommonPack, {9, 2 * kChunkBytes}),
            bytes.substr(9, 2 * kChunkBytes));
}

TEST_F(Encryption, APurgeMakesLeftoversUselessAndNoHostWritesWithTheOldKey) {
  const std::string ref = store::ref_key("r");
  two.link().put(kAcmePack, "old");
  two.link().put(ref, ref_of_tenant("acme"));
  two.link().put("tenants/bolt/packs/a-1", "other");
  EXPECT_EQ(one.link().require(kAcmePack), "old");
  const store::Link under_way = two.link();
  under_way.put("tenants/acme/packs/b-1", "old");

  one.keyring->remove_tenant(one.link(), "acme");
  EXPECT_NE(one.link().require(kAcmePack), "old");
  EXPECT_EQ(one.link().require(ref), "");
  EXPECT_EQ(one.link().require("tenants/bolt/packs/a-1"), "other");

  two.link().put("tenants/acme/packs/c-1", "new");
  EXPECT_EQ(one.link().require("tenants/acme/packs/c-1"), "new");
  EXPECT_TRUE(two.link().exists("tenants/acme/packs/c-1"));
  EXPECT_FALSE(two.link().exists(kAcmePack));
  EXPECT_THROW(under_way.put(store::ref_key("late"), ref_of_tenant("acme")), Error);
  EXPECT_FALSE(shared.objects.contains(store::ref_key("late")));
}

// Lets another host act just before the keys are changed.
class BeforeKeyChange final : public store::Backend {
 public:
  BeforeKeyChange(std::shared_ptr<Backend> inner, std::function<void()> act)
      : inner_(std::move(inner)), act_(std::move(act)) {}

  std::optional<store::Version> put(const std::string& key, std::string_view bytes,
                                    const store::Condition& condition,
                                    const store::Timeout& timeout) override {
    if (key == store::kFormatKey && act_) std::exchange(act_, {})();
    return inner_->put(key, bytes, condition, timeout);
  }
  std::optional<store::Object> get(const std::string& key, std::uint64_t max_bytes,
                                   const store::Timeout& timeout) override {
    return inner_->get(key, max_bytes, timeout);
  }
  std::optional<std::string> get_range(const std::string& key, store::ByteRange range,
                                       const store::Timeout& timeout) override {
    return inner_->get_range(key, range, timeout);
  }
  bool exists(const std::string& key, const store::Timeout& timeout) override {
    return inner_->exists(key, timeout);
  }
  void remove(const std::string& key, const store::Timeout& timeout) override {
    inner_->remove(key, timeout);
  }
  void list(const std::string& prefix, const std::function<void(const store::Listed&)>& visit,
            const store::Timeout& timeout) override {
    inner_->list(prefix, visit, timeout);
  }
  std::string place_of(const std::string& key) const override { return inner_->place_of(key); }

 private:
  std::shared_ptr<Backend> inner_;
  std::function<void()> act_;
};

TEST_F(Encryption, APurgeRemovesARefThatIsPublishedWhileItRuns) {
  two.link().put(kAcmePack, "old");
  shared.objects[store::ref_key("damaged")].bytes = "noise";
  one.backend = std::make_shared<BeforeKeyChange>(
      one.backend, [&] { two.link().put(store::ref_key("late"), ref_of_tenant("acme")); });
  EXPECT_EQ(store::purge_tenant(one.link(), one.keyring.get(), "acme", false).names,
            std::vector<std::string>{"late"});
  EXPECT_FALSE(shared.objects.contains(store::ref_key("late")));
  EXPECT_TRUE(shared.objects.contains(store::ref_key("damaged")));
}

TEST_F(Encryption, HostsThatMakeKeysAndChangeTheMasterAtOnceLoseNothing) {
  const SecretKey next = SecretKey::random();
  const std::string next_file = file_with(next);
  const SharedStore empty = shared;
  for (std::uint64_t seed = 1; seed <= 20; ++seed) {
    shared = empty;
    Turns turns{seed};
    const auto keys_of = [](const std::string& host) {
      return std::vector{store::pack_key("acme", host + "-1"), store::pack_key(host, "a-1")};
    };
    const auto publish = [&](const std::string& name) {
      Host host{*this, {next_file, key_file}, &turns};
      for (const std::string& key : keys_of(name)) host.link().put(key, name);
    };
    turns.run({[&] { publish("a"); }, [&] { publish("b"); },
               [&] {
                 Host host{*this, {next_file, key_file}, &turns};
                 host.keyring->change_master(host.link(), next);
               }});
    Host reader{*this, {next_file}};
    for (const std::string name : {"a", "b"}) {
      for (const std::string& key : keys_of(name))
        ASSERT_EQ(reader.link().require(key), name) << "seed " << seed;
    }
  }
}

TEST_F(Encryption, ACrashAtAnyCallLeavesOneMasterThatOpensEverything) {
  const SecretKey next = SecretKey::random();
  const std::string next_file = file_with(next);
  one.link().put(kAcmePack, "data");
  const SharedStore before = shared;
  const auto opens = [&](const std::string& file) {
    try {
      return Host{*this, {file}}.link().require(kAcmePack) == "data";
    } catch (const store::Unavailable&) {
      return false;
    }
  };
  for (std::uint64_t moment = 0;; ++moment) {
    shared = before;
    Host host{*this, {next_file, key_file}};
    host.fate.moments_until_crash = moment;
    try {
      host.keyring->change_master(host.link(), next);
      EXPECT_GT(moment, 2U);
      break;
    } catch (const store::Unavailable&) {
      EXPECT_NE(opens(key_file), opens(next_file)) << moment;
    }
  }
  EXPECT_TRUE(opens(next_file));
  EXPECT_FALSE(opens(key_file));
  EXPECT_EQ(stored(kAcmePack), before.objects.at(kAcmePack).bytes);
}

TEST_F(Encryption, AlteredKeysAreRefused) {
  store::Format altered = format;
  altered.keys.back() ^= 1;
  for (const store::Format& other :
       {altered, store::Format{format.id}, store::new_format(master)}) {
    stored(store::kFormatKey) = encode(other);
    EXPECT_THROW(one.link().put(kCommonPack, "data"), store::Unavailable);
    EXPECT_EQ(shared.objects.size(), 1U);
  }
}

TEST_F(Encryption, KeyFilesAreReadAsPeopleSaveThem) {
  std::string lower;
  std::string upper;
  std::string utf16 = "\xFF\xFE";
  for (int i = 0; i < 4; ++i) {
    lower += "0123456789abcdef";
    upper += "0123456789ABCDEF";
  }
  for (const char letter : lower + "\r\n") utf16 += {letter, '\0'};
  const SecretKey key = store::read_key_file(file_with(lower));
  EXPECT_EQ(to_hex(std::string_view{key.bytes().data(), key.bytes().size()}), lower);
  for (const std::string& text : {lower + "\n", upper + "\r\n", "\xEF\xBB\xBF" + lower + " \n\n",
                                  lower.substr(0, 60) + "\n" + lower.substr(60), utf16}) {
    EXPECT_EQ(store::read_key_file(file_with(text)).bytes(), key.bytes());
  }
  for (const std::string& text : {std::string{}, lower.substr(1) + "\n", lower + "00",
                                  lower + "\n" + lower, "g" + lower.substr(1)}) {
    EXPECT_THROW(store::read_key_file(file_with(text)), Error);
  }
}

}  // namespace
}  // namespace lamella::test
