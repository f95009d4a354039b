#include <fcntl.h>
#include <linux/capability.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#include <algorithm>
#include <array>
#include <thread>

#include "os/on_exit.h"
#include "os/size_text.h"
#include "unit/image/ext4_reader.h"
#include "unit/image/rig.h"

namespace lamella::image {
namespace {

namespace fs = std::filesystem;

void set_xattr(const os::Path& path, const char* name, std::string_view value) {
  if (::lsetxattr(path.c_str(), name, value.data(), value.size(), 0) != 0) {
    fail_errno("cannot set {}", name);
  }
}

template <typename Value>
std::string bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::size_t open_descriptors() {
  return static_cast<std::size_t>(std::distance(fs::directory_iterator("/proc/self/fd"), {}));
}

class DirectoryImport : public testing::Test {
 protected:
  Ext4Reader import(const ImportOptions& options = {}) {
    import_source(root, options, target, {});
    EXPECT_TRUE(is_clean(target));
    return Ext4Reader(target.path());
  }

  // A little of everything that takes its own path through the writer.
  void make_mixed_tree() const {
    fs::create_directories(root / "a/b");
    put_file(root / "a/large", noise(2 * kMiB + 5));
    set_xattr(root / "a/large", "user.long", noise(1000));
    for (std::uint64_t i = 0; i < 10; ++i) put_file(root / "a/sparse", "data", i * kMiB);
    for (int i = 0; i < 40; ++i) put_file(root / "a/b" / fmt::format("{:0>200}", i), "small");
    fs::create_hard_link(root / "a/large", root / "again");
    fs::create_symlink(std::string(200, 'x'), root / "link");
  }

  // Follows the advice that a refusal gives.
  void expect_refusal_then_fit(std::uint64_t size, std::string_view cause) {
    FileTarget small;
    const auto refusal = refuses([&] { import_source(root, {.size = size}, small, {}); }, cause);
    ASSERT_TRUE(refusal);
    std::string_view advice = refusal.message();
    advice.remove_prefix(advice.find("--size ") + 7);
    const Ext4Reader image = import({.size = parse_size(advice.substr(0, advice.find(' ')))});
    EXPECT_LT(target.size, 3 * kMiB + 2 * std::max(size, 8 * kMiB));
  }

  os::TemporaryDirectory directory;
  const os::Path root = directory.path();
  FileTarget target;
};

TEST_F(DirectoryImport, GivesAnEmptyDirectoryRoomToWorkIn) {
  const Ext4Reader image = import();
  EXPECT_EQ(image.fs()->blocksize, 4096);
  EXPECT_GE(ext2fs_free_blocks_count(image.fs()->super) * 4096, kGiB);
  EXPECT_GE(image.fs()->super->s_free_inodes_count, 65'536);
  EXPECT_EQ(image.list("/").size(), 1);
  EXPECT_EQ(image.inode("lost+found").i_mode, S_IFDIR | 0700);
  EXPECT_LT(target.bytes_written, kMiB / 4);
}

TEST_F(DirectoryImport, KeepsContentAndNames) {
  const std::map<std::string, std::string> files{{"empty", ""},
                                                 {"block", noise(4096)},
                                                 {"large", noise(3 * kMiB + 1)},
                                                 {std::string(255, 'n'), "long"},
                                                 {"\xff\xfe\n\x1b", "not UTF-8"}};
  for (const auto& [name, content] : files) put_file(root / name, content);
  const Ext4Reader image = import();
  EXPECT_EQ(image.list("/").size(), files.size() + 1);
  for (const auto& [name, content] : files) EXPECT_TRUE(image.content(name) == content) << name;
}

TEST_F(DirectoryImport, KeepsModesAndTimes) {
  fs::create_directory(root / "tmp");
  put_file(root / "tmp/tool", "x");
  const std::map<std::string, mode_t> modes{
      {".", S_IFDIR | 0751}, {"tmp", S_IFDIR | 01777}, {"tmp/tool", S_IFREG | 06750}};
  const std::array<timespec, 2> times{{{1, 2}, {1'700'000'000, 123'456'789}}};
  for (const auto& [name, mode] : modes) {
    ASSERT_EQ(::chmod((root / name).c_str(), mode), 0);
    ASSERT_EQ(::utimensat(AT_FDCWD, (root / name).c_str(), times.data(), 0), 0);
  }
  const Ext4Reader image = import();
  for (const auto& [name, mode] : modes) {
    EXPECT_EQ(image.inode(name).i_mode, mode);
    EXPECT_EQ(image.inode(name).i_mtime, 1'700'000'000);
    EXPECT_EQ(image.inode(name).i_mtime_extra, 123'456'789 << 2);
  }
}

TEST_F(DirectoryImport, KeepsLinksAndFollowsNone) {
  const os::TemporaryDirectory outside;
  fs::create_directory(root / "sub");
  put_file(root / "one", "shared");
  fs::create_hard_link(root / "one", root / "sub/two");
  fs::create_hard_link(root / "one", outside.path() / "three");
  const std::map<std::string, std::string> links{{"out", outside.path()},
                                                 {"loop", "."},
                                                 {"59", std::string(59, 'x')},
                                                 {"60", std::string(60, 'x')},
                                                 {"4095", std::string(4095, 'x')}};
  for (const auto& [name, to] : links) fs::create_symlink(to, root / name);
  fs::create_hard_link(root / "loop", root / "same-loop");
  const Ext4Reader image = import();
  EXPECT_EQ(image.find("one"), image.find("sub/two"));
  EXPECT_EQ(image.inode("one").i_links_count, 2);
  EXPECT_EQ(image.find("loop"), image.find("same-loop"));
  for (const auto& [name, to] : links) {
    EXPECT_EQ(image.inode(name).i_mode, S_IFLNK | 0777);
    EXPECT_EQ(image.content(name), to);
  }
}

TEST_F(DirectoryImport, KeepsPipesAndSockets) {
  ASSERT_EQ(::mknod((root / "pipe").c_str(), S_IFIFO | 0600, 0), 0);
  ASSERT_EQ(::mknod((root / "socket").c_str(), S_IFSOCK | 0600, 0), 0);
  const Ext4Reader image = import();
  EXPECT_EQ(image.inode("pipe").i_mode, S_IFIFO | 0600);
  EXPECT_EQ(image.inode("socket").i_mode, S_IFSOCK | 0600);
}

TEST_F(DirectoryImport, KeepsDevicesOwnersAndCapabilities) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can make these";
  ASSERT_EQ(::mknod((root / "char").c_str(), S_IFCHR | 0600, makedev(1, 3)), 0);
  ASSERT_EQ(::mknod((root / "block").c_str(), S_IFBLK | 0600, makedev(4000, 70'000)), 0);
  put_file(root / "ping", "x");
  ASSERT_EQ(::chown((root / "ping").c_str(), 100'000, 4'000'000'000), 0);
  const std::string capability =
      bytes_of(vfs_cap_data{.magic_etc = VFS_CAP_REVISION_2, .data = {{1U << CAP_NET_RAW, 0}}});
  set_xattr(root / "ping", "security.capability", capability);
  fs::create_symlink("ping", root / "link");
  set_xattr(root / "link", "trusted.note", noise(500));

  const Ext4Reader image = import({.root_owner = true});
  const auto stat_in_debugfs = [&](const std::string& name) -> std::string {
    return runs({"debugfs", "-R", "stat " + name, target.path()}).message();
  };
  EXPECT_NE(stat_in_debugfs("char").find("number: 01:03 "), std::string::npos);
  EXPECT_NE(stat_in_debugfs("block").find("number: 4000:70000 "), std::string::npos);
  EXPECT_EQ(image.inode("block").i_mode, S_IFBLK | 0600);
  EXPECT_EQ(inode_uid(image.inode("ping")), 100'000);
  EXPECT_EQ(static_cast<std::uint32_t>(inode_gid(image.inode("ping"))), 4'000'000'000);
  EXPECT_EQ(image.xattr("ping", "security.capability"), capability);
  EXPECT_EQ(image.xattr("link", "trusted.note"), noise(500));
  EXPECT_EQ(image.content("link"), "ping");
}

TEST_F(DirectoryImport, KeepsXattrsAndAcls) {
  std::string acl = bytes_of(posix_acl_xattr_header{POSIX_ACL_XATTR_VERSION});
  for (const auto entry : {posix_acl_xattr_entry{ACL_USER_OBJ, 7, 0},
                           {ACL_USER, 5, 70'000},
                           {ACL_GROUP_OBJ, 5, 0},
                           {ACL_MASK, 5, 0},
                           {ACL_OTHER, 0, 0}}) {
    acl += bytes_of(entry);
  }
  const std::map<std::string, std::string> xattrs{{"user.empty", ""},
                                                  {"user.small", {"a\0b", 3}},
                                                  {"user.large", noise(3000)},
                                                  {"system.posix_acl_access", acl},
                                                  {"system.posix_acl_default", acl}};
  for (const auto& [name, value] : xattrs) set_xattr(root, name.c_str(), value);
  const Ext4Reader image = import();
  for (const auto& [name, value] : xattrs) EXPECT_TRUE(image.xattr("/", name) == value) << name;
}

TEST_F(DirectoryImport, KeepsHolesAndMakesThemFromZeros) {
  put_file(root / "sparse", "end", kTiB);
  std::filesystem::resize_file(root / "sparse", 2 * kTiB);
  put_file(root / "zeros", std::string(9 * kMiB, '\0'));
  const Ext4Reader image = import({.size = 8 * kMiB});
  const ext2_inode_large sparse = image.inode("sparse");
  EXPECT_EQ(EXT2_I_SIZE(&sparse), 2 * kTiB);
  EXPECT_EQ(sparse.i_blocks, 8);
  EXPECT_EQ(image.content("sparse", kTiB - 1, 5), std::string("\0end\0", 5));
  EXPECT_EQ(image.inode("zeros").i_size, 9 * kMiB);
  EXPECT_EQ(image.inode("zeros").i_blocks, 0);
}

TEST_F(DirectoryImport, KeepsATreeDeeperThanAnyPath) {
  const OnExit remove([&] { (void)runs({"rm", "-rf", root}); });
  os::Fd level = os::open_file(root, O_RDONLY);
  std::string path;
  for (int depth = 0; depth < 1100; ++depth) {
    ASSERT_EQ(::mkdirat(level.get(), "deep", 0755), 0);
    level = os::Fd{::openat(level.get(), "deep", O_RDONLY | O_CLOEXEC)};
    path += "/deep";
  }
  ASSERT_EQ(::symlinkat("bottom", level.get(), "link"), 0);
  put_file(root / "later", "top");
  const Ext4Reader image = import();
  EXPECT_EQ(image.content(path + "/link"), "bottom");
  EXPECT_EQ(image.content("later"), "top");
}

TEST_F(DirectoryImport, KeepsTheSourcesLostAndFound) {
  fs::create_directory(root / "lost+found");
  put_file(root / "lost+found/#12", "found");
  EXPECT_EQ(import().content("lost+found/#12"), "found");
}

TEST_F(DirectoryImport, StoresTheUsersFilesAsRootsOnlyIfAsked) {
  const OrdinaryUser user;
  const os::TemporaryDirectory own;
  put_file(own.path() / "file", "x");
  for (const bool root_owner : {false, true}) {
    FileTarget own_target;
    import_source(own.path(), {.root_owner = root_owner}, own_target, {});
    const Ext4Reader image(own_target.path());
    for (const char* name : {"/", "file"}) {
      EXPECT_EQ(inode_uid(image.inode(name)), root_owner ? 0 : ::geteuid());
      EXPECT_EQ(inode_gid(image.inode(name)), root_owner ? 0 : ::getegid());
    }
  }
}

TEST_F(DirectoryImport, NamesAnUnreadableEntry) {
  const OrdinaryUser user;
  const os::TemporaryDirectory own;
  fs::create_directory(own.path() / "etc");
  put_file(own.path() / "etc/shadow", "x");
  fs::permissions(own.path() / "etc/shadow", fs::perms::none);
  EXPECT_TRUE(refuses([&] { import_source(own.path(), {}, target, {}); },
                      "/etc/shadow: Permission denied"));
}

TEST_F(DirectoryImport, GivesTheSameBytesForACopyAndOnManyThreads) {
  make_mixed_tree();
  const os::TemporaryDirectory elsewhere;
  ASSERT_TRUE(runs({"cp", "-a", root, elsewhere.path() / "copy"}));
  import_source(elsewhere.path() / "copy", {.size = 16 * kMiB}, target, {});
  ASSERT_TRUE(is_clean(target));
  std::array<FileTarget, 4> others;
  {
    std::vector<std::jthread> threads;
    threads.reserve(others.size());
    for (FileTarget& other : others) {
      threads.emplace_back([&] { import_source(root, {.size = 16 * kMiB}, other, {}); });
    }
  }
  for (const FileTarget& other : others) EXPECT_TRUE(runs({"cmp", target.path(), other.path()}));
  EXPECT_EQ(Ext4Reader(target.path()).fs()->super->s_wtime, 946'684'800);
}

TEST_F(DirectoryImport, AdvisesASizeWhenBlocksRunOut) {
  put_file(root / "large", noise(20 * kMiB));
  expect_refusal_then_fit(16 * kMiB, "out of space");
}

TEST_F(DirectoryImport, AdvisesASizeWhenInodesRunOut) {
  for (int i = 0; i < 3000; ++i) put_file(root / std::to_string(i), "");
  expect_refusal_then_fit(8 * kMiB, "out of inodes");
}

TEST_F(DirectoryImport, AdvisesASizeWhenNoJournalFits) { expect_refusal_then_fit(0, "too small"); }

TEST_F(DirectoryImport, CanBeCancelledAtEveryReport) {
  struct Cancelled {};
  make_mixed_tree();
  std::vector<std::pair<std::uint64_t, std::uint64_t>> reports;
  import_source(root, {}, target,
                [&](auto done, auto total) { reports.emplace_back(done, total); });
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_GT(reports.back().first, 2 * kMiB);
  EXPECT_EQ(reports.back().first, reports.back().second);

  const std::size_t descriptors = open_descriptors();
  for (std::size_t last = 0; last < reports.size(); ++last) {
    FileTarget other;
    std::size_t count = 0;
    const auto cancel = [&](auto, auto) {
      if (count++ == last) throw Cancelled{};
    };
    EXPECT_THROW(import_source(root, {}, other, cancel), Cancelled);
  }
  EXPECT_EQ(open_descriptors(), descriptors);
}

TEST_F(DirectoryImport, PassesOnEveryFailureOfTheTarget) {
  make_mixed_tree();
  import_source(root, {}, target, {});
  for (std::uint64_t call = 0; call < target.calls; ++call) {
    FileTarget failing;
    failing.failing_call = call;
    EXPECT_TRUE(refuses([&] { import_source(root, {}, failing, {}); }, "target failed")) << call;
  }
}

}  // namespace
}  // namespace lamella::image
