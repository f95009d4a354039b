#include "image/files/parser/insertion.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "image/files/parser/editor.h"
#include "image/files/parser/file_data.h"
#include "image/files/parser/link.h"
#include "os/error.h"

namespace lamella::image::files {
namespace {

std::optional<std::uint32_t> number_in(std::string_view text) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size() || number == ~0U)
    return std::nullopt;
  return number;
}

// Field `index` of the name's line in the disk's own /etc/passwd or /etc/group.
std::uint32_t look_up(FileSystem& files, const std::string& table, const std::string& name,
                      int index) {
  const FileData data{files, files.find(table)};
  std::string text(std::min<std::uint64_t>(data.size(), 16 * kLargestPayload), '\0');
  data.read(0, text);
  std::istringstream lines{text};
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(name + ':')) continue;
    std::istringstream fields{line};
    std::string field;
    for (int i = 0; i <= index; ++i) std::getline(fields, field, ':');
    if (const auto number = number_in(field)) return *number;
  }
  fail(ErrorCode::invalid, "{}:{} has no '{}'; give --chown a name from it, or a number",
       files.view().name(), table, name);
}

Owner owner_named(FileSystem& files, const std::string& text) {
  if (text.empty()) return {};
  const std::size_t colon = text.find(':');
  const std::string user = text.substr(0, colon);
  const auto uid = number_in(user);
  Owner owner{uid ? *uid : look_up(files, "/etc/passwd", user, 2)};
  if (colon == std::string::npos) {
    owner.gid = uid ? *uid : look_up(files, "/etc/passwd", user, 3);
  } else {
    const std::string group = text.substr(colon + 1);
    const auto gid = number_in(group);
    owner.gid = gid ? *gid : look_up(files, "/etc/group", group, 2);
  }
  return owner;
}

class Insertion {
 public:
  Insertion(FileSystem& files, std::string path, const Owner& owner)
      : files_(files), editor_(files), path_(std::move(path)), owner_(owner) {}

  void run() {
    for (Record record = receive(); record.kind != Kind::done; record = receive()) {
      if (record.kind == Kind::data) {
        take_data(record.value, record.payload);
      } else {
        end_file();
        add(Entry::decode(record.payload));
      }
    }
    end_file();
    while (!levels_.empty()) leave_directory();
    editor_.commit();
  }

 private:
  struct Level {
    ext2_ino_t number = 0;
    std::string path;
    bool is_new = false;
    // What its mtime will be, if it changes.
    std::optional<timespec> modified;
    // Unknown until a name is wanted. The library's own search reads them all each time.
    std::optional<std::vector<Child>> old_children;
  };

  void add(Entry entry) {
    if (entry.facts.depth == 0 && !place_top(entry)) return;
    while (levels_.size() > entry.facts.depth + 1) leave_directory();
    Level& parent = levels_.back();
    const std::string path = parent.path + '/' + entry.name;
    const bool is_directory = S_ISDIR(entry.facts.mode);

    if (const ext2_ino_t taken = old_child(parent, entry.name)) {
      // A directory may go through a link to one, as from /bin to /usr/bin.
      const Node old = is_directory ? files_.find(path) : files_.node(taken);
      if (old.is_directory() != is_directory) fail_at(is_directory ? ENOTDIR : EISDIR, path);
      if (is_directory) {
        levels_.push_back({old.number, path, false, entry.facts.modified});
        return;
      }
      editor_.unlink(parent.number, entry.name, old);
    }
    const ext2_ino_t number = inode_for(entry, parent.number);
    editor_.link(parent.number, entry.name, number);
    if (!parent.modified) parent.modified = timespec{std::time(nullptr)};
    if (is_directory) levels_.push_back({number, path, true, entry.facts.modified});
  }

  // Finds the top's directory and name. False if the top merges with a directory that exists.
  bool place_top(Entry& entry) {
    const Location found = files_.locate(path_);
    if (found.number != 0 && files_.node(found.number).is_directory()) {
      levels_.push_back({found.number, found.path});
      if (!entry.name.empty()) return true;
      levels_.push_back({found.number, found.path});
      return false;
    }
    if (path_.ends_with('/') && !S_ISDIR(entry.facts.mode)) {
      fail_at(found.number == 0 ? ENOENT : ENOTDIR, path_);
    }
    levels_.push_back({found.parent, found.path.substr(0, found.path.rfind('/'))});
    entry.name = found.path.substr(found.path.rfind('/') + 1);
    return true;
  }

  ext2_ino_t old_child(Level& level, const std::string& name) {
    if (level.is_new) return 0;
    if (!level.old_children) level.old_children = files_.children(level.number);
    const auto child = std::ranges::lower_bound(*level.old_children, name, {}, &Child::name);
    return child != level.old_children->end() && child->name == name ? child->number : 0;
  }

  ext2_ino_t inode_for(const Entry& entry, ext2_ino_t parent) {
    if (const auto first = linked_.find(entry.facts.link_group); first != linked_.end()) {
      editor_.count_another_link(first->second);
      return first->second;
    }
    file_ = editor_.create(parent, entry, owner_);
    if (entry.facts.link_group != 0) linked_[entry.facts.link_group] = file_;
    return file_;
  }

  void leave_directory() {
    const Level left = std::move(levels_.back());
    levels_.pop_back();
    if (left.modified) editor_.set_modified(left.number, *left.modified);
    // Through a link such as X11 -> . it may have been one of these, which then has new names.
    for (Level& level : levels_) {
      if (level.number != left.number) continue;
      level.is_new = false;
      level.old_children.reset();
    }
  }

  // Pieces need not start or end with a block.
  void take_data(std::uint64_t at, std::string_view bytes) {
    const std::uint64_t unit = files_.block_bytes();
    if (pending_.empty() || at / unit != pending_block_) {
      end_file();
      pending_block_ = at / unit;
    }
    pending_.resize(at % unit);
    pending_ += bytes;
    const std::uint64_t whole = pending_.size() / unit;
    editor_.append(file_, pending_block_, std::string_view{pending_}.substr(0, whole * unit));
    pending_.erase(0, whole * unit);
    pending_block_ += whole;
  }

  void end_file() {
    if (pending_.empty()) return;
    pending_.resize(files_.block_bytes());
    editor_.append(file_, pending_block_, pending_);
    pending_.clear();
  }

  [[noreturn]] void fail_at(int cause, const std::string& path) const {
    throw system_failure(cause, fmt::format("cannot write {}:{}", files_.view().name(), path));
  }

  FileSystem& files_;
  Editor editor_;
  std::string path_;
  Owner owner_;
  // The first holds the top.
  std::vector<Level> levels_;
  std::map<std::uint64_t, ext2_ino_t> linked_;
  ext2_ino_t file_ = 0;
  // Less than a block of the file, not yet written.
  std::string pending_;
  std::uint64_t pending_block_ = 0;
};

}  // namespace

void insert_tree(FileSystem& files, const std::string& path, const std::string& owner) {
  Insertion{files, path, owner_named(files, owner)}.run();
}

}  // namespace lamella::image::files
