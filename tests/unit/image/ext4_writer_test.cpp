#include "image/ext4_writer.h"

#include <sys/stat.h>

#include <random>

#include "unit/image/ext4_reader.h"
#include "unit/image/rig.h"

namespace lamella::image {
namespace {

Piece no_content() { return {}; }

Piece piece_of(std::string_view bytes, std::uint64_t at) {
  return {at, std::as_bytes(std::span(bytes))};
}

Ext4Writer format(FileTarget& target, std::uint64_t size = kGiB, const Ext4Demand& demand = {}) {
  target.set_size(size);
  return {target, geometry_for(size, demand), 1, {}};
}

TEST(Ext4Writer, AssemblesPiecesOfAnyAlignment) {
  FileTarget target;
  Ext4Writer writer = format(target);
  std::mt19937_64 random{7};
  std::vector<std::string> expected;
  for (int file = 0; file < 50; ++file) {
    const std::string data = noise(random() % 100'000, random());
    std::string& model = expected.emplace_back(data.size(), '\0');
    std::size_t at = 0;
    writer.add_file(kRootInode, std::to_string(file), {}, data.size(), [&] {
      if (random() % 3 == 0) at = std::min<std::size_t>(at + random() % 9000, data.size());
      const auto bytes = std::string_view(data).substr(at, 1 + random() % 13'000);
      model.replace(at, bytes.size(), bytes);
      return piece_of(bytes, std::exchange(at, at + bytes.size()));
    });
  }
  writer.finish();
  ASSERT_TRUE(is_clean(target));
  const Ext4Reader reader(target.path());
  for (std::size_t file = 0; file < expected.size(); ++file) {
    EXPECT_TRUE(reader.content(std::to_string(file)) == expected[file]) << file;
  }
}

TEST(Ext4Writer, WritesAFileThatSpansGroupsInLargePieces) {
  FileTarget target;
  Ext4Writer writer = format(target);
  const std::string chunk = noise(kMiB);
  constexpr std::uint64_t kSize = 420 * kMiB;  // Long enough for an extent of the greatest length.
  std::uint64_t at = 0;
  writer.add_file(kRootInode, "large", {}, kSize, [&] {
    return at < kSize ? piece_of(chunk, std::exchange(at, at + kMiB)) : Piece{};
  });
  writer.finish();
  EXPECT_LT(target.calls, 450);
  ASSERT_TRUE(is_clean(target));
  const Ext4Reader reader(target.path());
  for (at = 0; at < kSize; at += kMiB) {
    ASSERT_TRUE(reader.content("large", at + kMiB - 100, 100) == chunk.substr(kMiB - 100)) << at;
  }
}

TEST(Ext4Writer, BuildsADeepExtentTree) {
  FileTarget target;
  Ext4Writer writer = format(target);
  constexpr std::uint64_t kPieces = 3000;
  std::uint64_t next = 0;
  std::string text;
  writer.add_file(kRootInode, "comb", {}, kPieces * kGiB, [&] {
    text = std::to_string(next);
    return next < kPieces ? piece_of(text, next++ * kGiB) : Piece{};
  });
  writer.finish();
  ASSERT_TRUE(is_clean(target));
  const Ext4Reader reader(target.path());
  for (std::uint64_t i = 0; i < kPieces; ++i) {
    text = std::to_string(i) + '\0';
    ASSERT_EQ(reader.content("comb", i * kGiB, text.size()), text);
  }
}

// It has two levels of index, and more subdirectories than a link count can hold.
TEST(Ext4Writer, IndexesAHugeDirectory) {
  FileTarget target;
  constexpr std::size_t kEntries = 100'000;
  Ext4Writer writer = format(target, 2 * kGiB);
  const Inode huge = writer.add_directory(kRootInode, "huge", {});
  std::map<std::string, ext2_ino_t> expected;
  for (std::size_t i = 0; i < kEntries; ++i) {
    const std::string name = fmt::format("entr\xff-number-{}", i);
    expected[name] =
        static_cast<ext2_ino_t>(i < 65'001 ? writer.add_directory(huge, name, {})
                                           : writer.add_file(huge, name, {}, 0, no_content));
  }
  writer.finish();
  EXPECT_LT(target.calls, kEntries / 5);
  ASSERT_TRUE(is_clean(target));
  const Ext4Reader reader(target.path());
  EXPECT_TRUE(reader.list("huge") == expected);
  EXPECT_NE(reader.inode("huge").i_flags & EXT2_INDEX_FL, 0);
  EXPECT_EQ(reader.inode("huge").i_links_count, 1);
}

TEST(Ext4Writer, WritesDirectoriesOfEverySmallSize) {
  FileTarget target;
  Ext4Writer writer = format(target);
  for (std::size_t size = 0; size < 40; ++size) {
    const Inode directory = writer.add_directory(kRootInode, std::to_string(size), {});
    for (std::size_t i = 0; i < size; ++i) {
      writer.add_special(directory, fmt::format("{:0>{}}", i, 255 - size % 16), {}, S_IFIFO, 0);
    }
  }
  writer.finish();
  ASSERT_TRUE(is_clean(target));
  const Ext4Reader reader(target.path());
  for (std::size_t size = 0; size < 40; ++size) {
    EXPECT_EQ(reader.list(std::to_string(size)).size(), size);
  }
}

TEST(Ext4Writer, KeepsTimesOutsideThe32BitRange) {
  FileTarget target;
  Ext4Writer writer = format(target);
  const std::map<std::string, std::time_t> times{
      {"1960", -315'619'200}, {"1970", 0}, {"2100", 4'102'444'800}, {"2400", 13'569'465'600}};
  for (const auto& [year, time] : times) {
    writer.add_file(kRootInode, year, {.modified = {time, 5}}, 0, no_content);
  }
  writer.finish();
  ASSERT_TRUE(is_clean(target));
  const Ext4Reader reader(target.path());
  for (const auto& [year, time] : times) {
    const ext2_inode_large inode = reader.inode(year);
    const std::int64_t spans = inode.i_mtime_extra & EXT4_EPOCH_MASK;
    EXPECT_EQ(static_cast<std::int32_t>(inode.i_mtime) + (spans << 32), time);
    EXPECT_EQ(inode.i_mtime_extra >> EXT4_EPOCH_BITS, 5);
  }
}

TEST(Ext4Writer, LeavesAHugeFileSystemAlmostAllHoles) {
  FileTarget target;
  format(target, kTiB).finish();
  EXPECT_LT(target.bytes_written, 5 * kMiB);
  const Ext4Reader reader(target.path());
  EXPECT_NE(ext2fs_has_feature_journal(reader.fs()->super), 0);
  for (dgrp_t group = 0; group < reader.fs()->group_desc_count; ++group) {
    ASSERT_NE(ext2fs_bg_flags_test(reader.fs(), group, EXT2_BG_INODE_ZEROED), 0) << group;
  }
  EXPECT_TRUE(is_clean(target));
}

TEST(Ext4Writer, MakesWhatResize2fsCanGrow) {
  for (const std::uint64_t size : {8 * kMiB, 129 * kMiB, 2 * kGiB}) {
    FileTarget target;
    Ext4Writer writer = format(target, size);
    writer.add_symlink(kRootInode, "kept", {}, std::string(100, 'x'));
    writer.finish();
    std::filesystem::resize_file(target.path(), 20 * kGiB);
    ASSERT_TRUE(runs({"resize2fs", target.path()}));
    ASSERT_TRUE(is_clean(target));
    const Ext4Reader reader(target.path());
    EXPECT_EQ(ext2fs_blocks_count(reader.fs()->super), 20 * kGiB / 4096);
    EXPECT_EQ(reader.content("kept"), std::string(100, 'x'));
  }
}

TEST(Ext4Geometry, PromisesOnlyWhatFits) {
  std::mt19937_64 random{3};
  for (int round = 0; round < 200; ++round) {
    const Ext4Demand demand{.blocks = random() % (1U << (8 + round % 12)),
                            .inodes = random() % (1U << (4 + round % 15))};
    FileTarget target;
    format(target, tight_size(demand), demand).finish();
    const Ext4Reader reader(target.path());
    EXPECT_GE(ext2fs_free_blocks_count(reader.fs()->super), demand.blocks) << round;
    EXPECT_GE(reader.fs()->super->s_free_inodes_count, demand.inodes) << round;
  }
}

testing::AssertionResult writer_refuses(const std::function<void(Ext4Writer&)>& action,
                                        std::string_view words) {
  FileTarget target;
  Ext4Writer writer = format(target);
  return refuses([&] { action(writer); }, words);
}

TEST(Ext4Writer, RefusesBadNames) {
  for (const std::string& name :
       std::vector<std::string>{"", ".", "..", "a/b", {"a\0b", 3}, std::string(256, 'n'), "x"}) {
    EXPECT_TRUE(writer_refuses(
        [&](Ext4Writer& writer) {
          writer.add_directory(kRootInode, "x", {});
          writer.add_directory(kRootInode, name, {});
        },
        "name"));
  }
}

TEST(Ext4Writer, RefusesWhatExt4CannotHold) {
  const std::map<std::string, std::function<void(Ext4Writer&)>> cases{
      {"4095 bytes",
       [](auto& writer) { writer.add_symlink(kRootInode, "a", {}, std::string(4096, 'x')); }},
      {"16 TiB", [](auto& writer) { writer.add_file(kRootInode, "a", {}, 16 * kTiB, no_content); }},
      {"outruns",
       [](auto& writer) {
         writer.add_file(kRootInode, "a", {}, 3, [] { return piece_of("four", 0); });
       }},
      {"user.big",
       [](auto& writer) {
         writer.add_directory(kRootInode, "a", {.xattrs = {{"user.big", noise(5000)}}});
       }},
      {"not a directory",
       [](auto& writer) {
         writer.add_directory(writer.add_symlink(kRootInode, "a", {}, "/"), "b", {});
       }},
      {"cannot have a hard link",
       [](auto& writer) { writer.add_hard_link(kRootInode, "a", kRootInode); }},
      {"65,000",
       [](auto& writer) {
         const Inode file = writer.add_file(kRootInode, "a", {}, 0, no_content);
         for (int i = 0; i < 65'000; ++i) writer.add_hard_link(kRootInode, std::to_string(i), file);
       }},
  };
  for (const auto& [words, action] : cases) EXPECT_TRUE(writer_refuses(action, words)) << words;
}

}  // namespace
}  // namespace lamella::image
