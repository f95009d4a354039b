// A real directory that is kept equal to a FileSystem. The product works on the real files, and
// libc.cpp reports each of its calls here. One machine exists at a time.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <functional>
#include <mutex>
#include <set>
#include <string_view>
#include <thread>
#include <unordered_map>

#include "os/files.h"
#include "unit/crash/file_system.h"

namespace lamella::crash {

struct Fault {
  // How many calls work before the one that fails.
  std::uint64_t after = 0;
  int cause = EIO;
};

class Machine {
 public:
  class Call;

  explicit Machine(std::uint64_t seed);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine();

  // Null unless one is on.
  static Machine* running();

  const os::Path& path() const { return path_; }
  // For files that no crash touches.
  const os::Path& elsewhere() const { return directory_.path(); }

  // Makes the directory show these files to a new process, in the boot with that number.
  void switch_on(FileSystem files, std::uint64_t boot);
  // Returns what has happened since.
  std::vector<Event> switch_off();
  void mark(std::uint64_t number);
  // How the real files differ from the model, which they do if libc.cpp misses a call.
  std::optional<std::string> find_drift() const;

  void arm(std::optional<Fault> fault);
  // Returns the kind of call that failed, if one did.
  std::optional<std::string> disarm();

  // Lets the other threads finish, before a call by the one that made the machine.
  std::function<void()> settle;
  // That thread has sent a message, which may have set a worker off.
  bool stirred = false;
  bool has_hard_links = true;
  bool notes_callers = false;
  // A rename with any of these among its callers does nothing.
  std::set<void*> skipped_renames;

  // What libc.cpp answers in place of the real machine.
  std::uint64_t next_random();
  std::int64_t next_millisecond() { return ++milliseconds_; }
  std::uint64_t process_number() const { return process_number_; }
  std::optional<NodeId> node_of(int fd);
  // Otherwise a call that changes nothing need not be looked at.
  bool watches_every_call() const;
  void before_message();
  void before_unmapping(const void* start);

 private:
  struct Mapped {
    NodeId node;
    std::uint64_t offset;
    std::size_t bytes;
  };

  void mirror_directory(const os::Path& path, NodeId shown, const FileSystem& files, NodeId wanted);
  std::optional<std::string> find_drift(const os::Path& path, NodeId id) const;
  NodeId look_up(int directory, const char* path);
  void notice_stores(const char* start, const Mapped& mapped);
  void notice_all_stores();
  void record(Event event);

  os::TemporaryDirectory directory_;
  os::Path path_;
  dev_t device_ = 0;
  std::thread::id driver_ = std::this_thread::get_id();

  std::mutex mutex_;
  FileSystem files_;
  std::vector<Event> events_;
  std::unordered_map<ino_t, NodeId> nodes_;
  // No two files ever share a number, whichever histories they are in.
  NodeId last_node_ = 100;
  std::map<const char*, Mapped> mappings_;
  std::optional<Fault> fault_;
  std::atomic<bool> armed_ = false;
  std::optional<std::string> failed_call_;

  std::mutex random_mutex_;
  Random random_;
  std::atomic<std::int64_t> milliseconds_ = 1'700'000'000'000;
  std::uint64_t process_number_ = 0;
};

// One call to libc, from before the real one until after. It does nothing for other files.
class Machine::Call {
 public:
  Call(std::string_view kind, int fd);
  // For a call on an entry of a directory.
  Call(std::string_view kind, int directory, const char* path);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  explicit operator bool() const { return node_ != kNoNode; }
  // Sets errno if so.
  bool fails();
  bool is_skipped() const;

  // What the real call has done.
  void opened(int fd, int flags);
  void wrote(std::uint64_t at, std::string bytes);
  void resized(std::uint64_t bytes);
  void allocated(int mode, std::uint64_t at, std::uint64_t bytes);
  void mapped(const void* start, std::uint64_t offset, std::size_t bytes);
  void synced(int fd);
  void dropped_cache(int fd);
  void made_directory();
  void linked();
  void unlinked();
  void renamed_from(int directory, const char* path);

 private:
  void enter(int directory, const char* path);
  NodeId add_node(Event::Kind kind, int directory, const char* path);
  const FileSystem::Node& node() const { return machine_->files_.node(node_); }

  Machine* machine_ = running();
  std::unique_lock<std::mutex> lock_;
  std::string_view kind_;
  // The file, or the directory that has the entry.
  NodeId node_ = kNoNode;
  int directory_ = -1;
  const char* path_ = "";
  std::string name_;
  std::vector<void*> callers_;
};

}  // namespace lamella::crash
