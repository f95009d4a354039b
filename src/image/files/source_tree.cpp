#include "image/files/source_tree.h"

#include <fcntl.h>

#include "image/file_reader.h"
#include "image/files/names.h"
#include "image/tree_walk.h"

namespace lamella::image::files {
namespace {

Entry entry_for(const struct stat& info, std::size_t depth, std::string name) {
  return {{.depth = static_cast<std::uint32_t>(depth),
           .mode = info.st_mode,
           .size = static_cast<std::uint64_t>(info.st_size),
           .modified = info.st_mtim,
           .device = info.st_rdev},
          std::move(name)};
}

class Sender {
 public:
  explicit Sender(const SendRecord& send) : send_(send) {}

  void send_tree(const os::Path& source, const std::string& top_name) {
    TreeWalk walk{source};
    do {
      const struct stat& info = walk.info();
      Entry entry = entry_for(info, walk.depth(), walk.depth() == 0 ? top_name : walk.name());
      if (S_ISLNK(info.st_mode)) entry.link_target = walk.link_target();
      bool is_first_name = true;
      if (!S_ISDIR(info.st_mode) && info.st_nlink > 1) {
        const auto [group, added] =
            link_groups_.try_emplace({info.st_dev, info.st_ino}, link_groups_.size() + 1);
        entry.facts.link_group = group->second;
        is_first_name = added;
      }
      send_entry(entry);
      if (S_ISREG(info.st_mode) && is_first_name) {
        const os::Fd file = walk.open();
        send_data({file.get(), entry.facts.size, [&] { return walk.path(); }});
      }
    } while (walk.advance());
  }

  void send_entry(const Entry& entry) {
    send_({Kind::entry, 0, entry.encoded()});
    ++copied_.entries;
  }

  void send_data(FileReader reader) {
    for (Piece piece; !(piece = reader.next(buffer_)).bytes.empty();) {
      send_({Kind::data, piece.at, text_of(piece.bytes)});
      copied_.bytes += piece.bytes.size();
    }
  }

  const Copied& copied() const { return copied_; }

 private:
  const SendRecord& send_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(kLargestPayload / 4);
  std::map<std::pair<dev_t, ino_t>, std::uint64_t> link_groups_;
  Copied copied_;
};

}  // namespace

Copied send_source(const os::Path& source, bool contents_only, const SendRecord& send) {
  const auto name = [&] { return shown(source.native()); };
  struct stat info{};
  if (::stat(source.c_str(), &info) != 0) fail_errno("cannot read {}", name());
  Sender sender{send};
  if (S_ISDIR(info.st_mode)) {
    sender.send_tree(source, contents_only ? "" : source.filename());
  } else if (S_ISREG(info.st_mode) && !contents_only) {
    const os::Fd file = os::open_file(source, O_RDONLY | O_NONBLOCK);
    const Entry entry = entry_for(info, 0, source.filename());
    sender.send_entry(entry);
    sender.send_data({file.get(), entry.facts.size, name});
  } else {
    fail(ErrorCode::invalid, "{} is not a {}; check the path", name(),
         contents_only ? "directory" : "regular file or a directory");
  }
  send({Kind::done});
  return sender.copied();
}

}  // namespace lamella::image::files
