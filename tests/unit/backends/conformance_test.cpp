// What store/backend.h promises, on a directory and on a real S3 server.
#include <ctime>
#include <limits>

#include "unit/backends/rig.h"

namespace lamella::store::backends {
namespace {

using Keys = std::vector<std::string>;

class Conformance : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    location_ = GetParam() == "s3" ? S3Server::fresh_location() + "/a b+c%41&é"
                                   : (scratch_.path() / "new/store").native();
    store_ = another_host();
    ASSERT_FALSE(store_->get("format", kAnySize, kAmple));
    ASSERT_TRUE(store_->put("format", "1", Condition::absent(), kAmple));
  }

  std::unique_ptr<Backend> another_host() const {
    return connect(location_,
                   GetParam() == "s3" ? S3Server::shared().environment() : Environment{});
  }
  Version put(const std::string& key, std::string_view bytes) {
    return store_->put(key, bytes, {}, kAmple).value();
  }
  Object get(const std::string& key) { return store_->get(key, kAnySize, kAmple).value(); }

  os::TemporaryDirectory scratch_;
  std::string location_;
  std::unique_ptr<Backend> store_;
};

TEST_P(Conformance, ObjectsComeBackOnAnyHost) {
  const std::string key = "a/B_-.@9/" + std::string(200, 'k');
  for (const std::size_t size : {0, 1, (3 << 20) + 1}) {
    const std::string bytes = seeded_bytes(size);
    const Version version = put(key, bytes);
    const Object object = another_host()->get(key, size, kAmple).value();
    EXPECT_TRUE(object.bytes == bytes);
    EXPECT_EQ(object.version, version);
    EXPECT_TRUE(store_->exists(key, kAmple));
  }
  EXPECT_EQ(keys_under(*store_, "a/"), Keys{key});
}

TEST_P(Conformance, MissingObjectsAreNone) {
  put("a/b", "x");
  put("gone/c", "x");
  store_->remove("gone/c", kAmple);
  for (const char* key : {"nothing", "a", "a/nothing", "gone/c"}) {
    EXPECT_FALSE(store_->get(key, kAnySize, kAmple)) << key;
    EXPECT_FALSE(store_->get_range(key, {0, 1}, kAmple)) << key;
    EXPECT_FALSE(store_->get_range(key, {0, 0}, kAmple)) << key;
    EXPECT_FALSE(store_->exists(key, kAmple)) << key;
    store_->remove(key, kAmple);
  }
  EXPECT_EQ(keys_under(*store_, ""), (Keys{"a/b", "format"}));
}

TEST_P(Conformance, RangesEndWithTheObject) {
  constexpr auto kMax = std::numeric_limits<std::uint64_t>::max();
  put("digits", "0123456789");
  put("empty", "");
  EXPECT_EQ(store_->get_range("digits", {2, 3}, kAmple), "234");
  EXPECT_EQ(store_->get_range("digits", {0, 10}, kAmple), "0123456789");
  EXPECT_EQ(store_->get_range("digits", {8, kMax}, kAmple), "89");
  EXPECT_EQ(store_->get_range("digits", {10, 1}, kAmple), "");
  EXPECT_EQ(store_->get_range("digits", {kMax, kMax}, kAmple), "");
  EXPECT_EQ(store_->get_range("digits", {3, 0}, kAmple), "");
  EXPECT_EQ(store_->get_range("empty", {0, 5}, kAmple), "");
}

TEST_P(Conformance, AnOversizedObjectIsDamaged) {
  put("big", "12345");
  const Failure failure = failure_of([&] { store_->get("big", 4, kAmple); });
  EXPECT_EQ(failure.code, ErrorCode::damaged);
  EXPECT_TRUE(has(failure.message, location_ + "/big"));
  EXPECT_EQ(get("big").bytes, "12345");
}

TEST_P(Conformance, ConditionsHold) {
  const Version first = store_->put("r/k", "one", Condition::absent(), kAmple).value();
  EXPECT_FALSE(store_->put("r/k", "one", Condition::absent(), kAmple));
  const Version second = store_->put("r/k", "two", Condition::unchanged(first), kAmple).value();
  EXPECT_NE(first, second);
  EXPECT_FALSE(store_->put("r/k", "three", Condition::unchanged(first), kAmple));
  EXPECT_FALSE(store_->put("r/k", "three", Condition::unchanged(""), kAmple));
  EXPECT_EQ(get("r/k").bytes, "two");
}

TEST_P(Conformance, OneOfManyHostsCreatesAKey) {
  std::atomic<int> winners = 0;
  in_threads(8, [&](int /*host*/) {
    const auto own = another_host();
    for (const char* key : {"x/1", "y/2", "z/3"}) {
      if (own->put(key, "the same bytes", Condition::absent(), kAmple)) ++winners;
    }
  });
  EXPECT_EQ(winners, 3);
}

TEST_P(Conformance, CompareAndSwapLosesNoUpdate) {
  put("counter", "0");
  in_threads(4, [&](int /*host*/) {
    const auto own = another_host();
    for (int added = 0; added < 5;) {
      const Object seen = own->get("counter", kAnySize, kAmple).value();
      const std::string next = std::to_string(std::stoi(seen.bytes) + 1);
      if (own->put("counter", next, Condition::unchanged(seen.version), kAmple)) ++added;
    }
  });
  EXPECT_EQ(get("counter").bytes, "20");
}

TEST_P(Conformance, ListsDirectoriesAtAnyDepth) {
  for (const char* key : {"a/1", "a/b/2", "ab/3"}) put(key, key);
  EXPECT_EQ(keys_under(*store_, ""), (Keys{"a/1", "a/b/2", "ab/3", "format"}));
  EXPECT_EQ(keys_under(*store_, "none/"), Keys{});
  const auto check_and_remove = [&](const Listed& object) {
    EXPECT_EQ(object.size, object.key.size());
    EXPECT_NEAR(object.modified, std::time(nullptr), 600);
    store_->remove(object.key, kAmple);
  };
  store_->list("a/", check_and_remove, kAmple);
  EXPECT_EQ(keys_under(*store_, ""), (Keys{"ab/3", "format"}));
}

TEST_P(Conformance, ListsByTheStartOfAName) {
  for (const char* key : {"a/b", "a/bc/1", "a/c/b", "ab/2"}) put(key, key);
  EXPECT_EQ(keys_under(*store_, "a/b"), (Keys{"a/b", "a/bc/1"}));
  EXPECT_EQ(keys_under(*store_, "ab"), Keys{"ab/2"});
  EXPECT_EQ(keys_under(*store_, "a/bcd"), Keys{});
}

TEST_P(Conformance, ListsMoreThanAPage) {
  Keys keys;
  for (int i = 0; i < 1010; ++i) keys.push_back(fmt::format("many/disk@{:04}", i));
  in_threads(10, [&](int first) {
    for (std::size_t i = first; i < keys.size(); i += 10) put(keys[i], "");
  });
  EXPECT_EQ(keys_under(*store_, "many/"), keys);
}

TEST_P(Conformance, ReplacedKeysStayListedAndWhole) {
  const Keys keys{"r/a", "r/b", "r/c"};
  for (const auto& key : keys) put(key, std::string(5000, '0'));
  std::atomic<int> writing = 3;
  in_threads(4, [&](int thread) {
    if (thread < 3) {
      for (char fill = 'a'; fill < 'k'; ++fill) put(keys[thread], std::string(5000, fill));
      --writing;
    }
    for (int round = 0; thread == 3 && writing > 0 && round < 1000; ++round) {
      EXPECT_EQ(keys_under(*store_, "r/"), keys);
      const std::string bytes = get("r/a").bytes;
      EXPECT_EQ(bytes, std::string(5000, bytes.at(0)));
    }
  });
}

TEST_P(Conformance, PutsSurviveTheRemovalOfTheirNeighbours) {
  in_threads(4, [&](int thread) {
    const std::string key = fmt::format("deep/er/{}", thread);
    for (int round = 0; round < 15; ++round) {
      EXPECT_TRUE(store_->put(key, "x", Condition::absent(), kAmple));
      EXPECT_TRUE(store_->exists(key, kAmple));
      store_->remove(key, kAmple);
    }
  });
  EXPECT_EQ(keys_under(*store_, ""), Keys{"format"});
}

TEST_P(Conformance, BadKeysAreRefused) {
  for (const std::string& key :
       Keys{"", "/a", "a/", "a//b", "../a", "a/.b", "a b", "a\nb", "a?b", std::string(201, 'k')}) {
    EXPECT_EQ(failure_of([&] { put(key, "x"); }).code, ErrorCode::invalid) << key;
    EXPECT_EQ(failure_of([&] { get(key); }).code, ErrorCode::invalid) << key;
    EXPECT_EQ(failure_of([&] { store_->remove(key, kAmple); }).code, ErrorCode::invalid) << key;
  }
  for (const char* prefix : {"a b", "../", "a/..", "/"}) {
    EXPECT_EQ(failure_of([&] { keys_under(*store_, prefix); }).code, ErrorCode::invalid);
  }
}

TEST_P(Conformance, AStoppedCallDoesNothing) {
  const std::stop_source stop;
  stop.request_stop();
  EXPECT_EQ(failure_of([&] { store_->put("k", "x", {}, {kAmple.limit, stop.get_token()}); }).code,
            ErrorCode::cancelled);
  EXPECT_FALSE(store_->exists("k", kAmple));
}

INSTANTIATE_TEST_SUITE_P(Backends, Conformance, testing::Values("directory", "s3"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace lamella::store::backends
