#include "image/files/parser/archive.h"

#include <archive.h>
#include <archive_entry.h>

#include <set>

#include "image/files/parser/comparison.h"
#include "image/files/parser/file_data.h"
#include "image/files/parser/link.h"
#include "os/error.h"

namespace lamella::image::files {
namespace {

constexpr std::string_view kWhiteout = ".wh.";

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }
std::string last_name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }
std::string member_name(const std::string& path) { return path.empty() ? "." : path.substr(1); }

class TarWriter {
 public:
  // A layer has no sparse members, as its specification advises.
  TarWriter(FileSystem& files, bool is_layer) : files_(files), is_layer_(is_layer) {
    check(archive_write_set_format_pax(out_.get()));
    // Names are bytes, in no known character set.
    check(archive_write_set_options(out_.get(), "hdrcharset=BINARY,xattrheader=SCHILY"));
    check(archive_write_set_bytes_per_block(out_.get(), kPieceBytes));
    check(archive_write_set_bytes_in_last_block(out_.get(), 1));
    const auto write = [](archive*, void*, const void* bytes, std::size_t length) noexcept {
      send({Kind::data, 0, {static_cast<const char*>(bytes), length}});
      return static_cast<la_ssize_t>(length);
    };
    check(archive_write_open(out_.get(), nullptr, nullptr, write, nullptr));
  }

  void add(const std::string& path, const Node& node) {
    if (node.type() == S_IFSOCK) return;
    refuse_whiteout_name(path);
    archive_entry* entry = start_entry(path, node.raw.i_mode);
    archive_entry_set_uid(entry, node.uid());
    archive_entry_set_gid(entry, node.gid());
    archive_entry_set_mtime(entry, node.modified().tv_sec, node.modified().tv_nsec);
    archive_entry_set_rdev(entry, node.device());
    for (const auto& [name, value] : files_.xattrs(node)) {
      archive_entry_xattr_add_entry(entry, name.c_str(), value.data(), value.size());
    }
    if (node.has_other_names() && !first_names_.try_emplace(node.number, path).second) {
      archive_entry_copy_hardlink(entry, member_name(first_names_[node.number]).c_str());
    } else if (node.type() == S_IFLNK) {
      archive_entry_copy_symlink(entry, files_.link_target(node).c_str());
    } else if (node.type() == S_IFREG) {
      add_content({files_, node});
      return;
    }
    check(archive_write_header(out_.get(), entry));
  }

  void add_whiteout(const std::string& path) {
    refuse_whiteout_name(path);
    const auto marker = fmt::format("{}/{}{}", parent_of(path), kWhiteout, last_name_of(path));
    check(archive_write_header(out_.get(), start_entry(marker, S_IFREG)));
  }

  void add_everything() {
    Tour{files_}.walk(
        "", 0, files_.node(EXT2_ROOT_INO),
        [this](const std::string& path, std::size_t, const Node& node) { add(path, node); });
  }

  void finish() { check(archive_write_close(out_.get())); }

 private:
  struct Free {
    void operator()(archive* out) const noexcept {
      archive_write_fail(out);  // Or it would pad an unfinished member, which may be terabytes.
      archive_write_free(out);
    }
    void operator()(archive_entry* entry) const noexcept { archive_entry_free(entry); }
  };

  void check(la_ssize_t result) const {
    if (result >= ARCHIVE_OK) return;
    const char* cause = archive_error_string(out_.get());
    fail(ErrorCode::failed, "cannot archive {}:{}: {}; export it raw", files_.view().name(),
         current_, cause != nullptr ? cause : "libarchive failed");
  }

  void refuse_whiteout_name(const std::string& path) const {
    if (is_layer_ && last_name_of(path).starts_with(kWhiteout)) {
      fail(ErrorCode::unsupported,
           "a layer would take {} for a whiteout; rename it, or use --format tar", path);
    }
  }

  archive_entry* start_entry(const std::string& path, mode_t mode) {
    current_ = path;
    archive_entry* entry = archive_entry_clear(entry_.get());
    archive_entry_copy_pathname(entry, member_name(path).c_str());
    archive_entry_set_mode(entry, mode);
    archive_entry_set_size(entry, 0);
    return entry;
  }

  void add_content(const FileData& data) {
    const auto size = static_cast<la_int64_t>(data.size());
    archive_entry_set_size(entry_.get(), size);
    std::uint64_t stored = 0;
    for (const FileData::Stretch& stretch : data.stored()) stored += stretch.end - stretch.at;
    if (!is_layer_ && stored < data.size()) {
      for (const FileData::Stretch& stretch : data.stored()) {
        archive_entry_sparse_add_entry(entry_.get(), static_cast<la_int64_t>(stretch.at),
                                       static_cast<la_int64_t>(stretch.end - stretch.at));
      }
      if (stored == 0) archive_entry_sparse_add_entry(entry_.get(), size, 0);
    }
    check(archive_write_header(out_.get(), entry_.get()));

    // The library wants the zeros even of a hole that it leaves out.
    std::uint64_t done = 0;
    const auto write = [&](std::string_view bytes) {
      check(archive_write_data(out_.get(), bytes.data(), bytes.size()));
      done += bytes.size();
    };
    const auto pad_to = [&](std::uint64_t end) {
      for (; done < end; show_life()) write(std::string_view{zeros_}.substr(0, end - done));
    };
    data.for_each_piece([&](std::uint64_t at, std::string_view bytes) {
      pad_to(at);
      write(bytes);
    });
    pad_to(data.size());
  }

  FileSystem& files_;
  bool is_layer_;
  std::unique_ptr<archive, Free> out_{archive_write_new()};
  std::unique_ptr<archive_entry, Free> entry_{archive_entry_new()};
  std::map<ext2_ino_t, std::string> first_names_;
  std::string current_;
  const std::string zeros_ = std::string(kLargestPayload, '\0');
};

// Paths with their inodes, or 0 for a whiteout. A directory sorts before what is in it.
using Members = std::map<std::string, ext2_ino_t>;

// A hard link's target must lie in the same layer, so a file comes with all its names.
void add_other_names(FileSystem& files, Members& members) {
  std::set<ext2_ino_t> linked;
  for (const auto& [path, number] : members) {
    if (number != 0 && files.node(number).has_other_names()) linked.insert(number);
  }
  if (linked.empty()) return;
  Tour{files}.walk("", 0, files.node(EXT2_ROOT_INO),
                   [&](const std::string& path, std::size_t, const Node& node) {
                     if (linked.contains(node.number)) members[path] = node.number;
                   });
}

// Applying a member disturbs its directory's mtime, and a missing one gets default attributes.
ext2_ino_t add_directory(FileSystem& files, Members& members, const std::string& path) {
  if (path.empty()) return members[path] = EXT2_ROOT_INO;
  if (const auto known = members.find(path); known != members.end()) return known->second;
  const ext2_ino_t parent = add_directory(files, members, parent_of(path));
  return members[path] = files.lookup(parent, last_name_of(path));
}

Members members_of_layer(FileSystem& base, FileSystem& files) {
  Members members;
  // What lay below these goes with them.
  std::set<std::string> gone;
  for (const FoundChange& change : compare(base, files)) {
    const bool removed = (change.flags & Change::kRemoved) != 0;
    const bool retyped = (change.flags & Change::kType) != 0;
    if (removed || retyped) gone.insert(change.path);
    if (removed && gone.contains(parent_of(change.path))) continue;
    const bool vanishes = removed || (retyped && files.node(change.number).type() == S_IFSOCK);
    members[change.path] = vanishes ? 0 : change.number;
  }
  add_other_names(files, members);
  for (const auto& [path, number] : Members{members}) {
    show_life();
    add_directory(files, members, parent_of(path));
  }
  return members;
}

}  // namespace

void send_tar(FileSystem& files) {
  TarWriter writer{files, false};
  writer.add_everything();
  writer.finish();
}

void send_oci_layer(FileSystem* base, FileSystem& files) {
  TarWriter writer{files, true};
  if (base == nullptr) {
    writer.add_everything();
  } else {
    for (const auto& [path, number] : members_of_layer(*base, files)) {
      number == 0 ? writer.add_whiteout(path) : writer.add(path, files.node(number));
    }
  }
  writer.finish();
}

}  // namespace lamella::image::files
