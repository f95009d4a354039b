#include "unit/crash/sync_sites.h"

#include <dlfcn.h>
#include <link.h>
#include <regex.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "os/error.h"
#include "os/files.h"
#include "os/socket.h"

namespace lamella::crash {
namespace {

constexpr const char* kSyncOrRename =
    R"(\b(f|fdata|m)?sync(fs|_directory|_upwards|_locked|_sums)?\(|\brename(at2?|_to)?\()";
// It begins with a type.
constexpr const char* kDeclaration =
    R"(^ *(\[\[nodiscard\]\] )?(virtual )?(void|int) ([A-Za-z]+::)*[a-z_]+\([^;{]*[;{])";

class Pattern {
 public:
  explicit Pattern(const char* text) { ensure(::regcomp(&regex_, text, REG_EXTENDED) == 0); }
  Pattern(const Pattern&) = delete;
  Pattern& operator=(const Pattern&) = delete;
  ~Pattern() { ::regfree(&regex_); }

  // Where its first match ends, or 0.
  std::size_t end_in(const std::string& text) const {
    regmatch_t match{};
    return ::regexec(&regex_, text.c_str(), 1, &match, 0) == 0 ? match.rm_eo : 0;
  }

 private:
  regex_t regex_{};
};

}  // namespace

std::map<std::string, std::string> sites_in_source() {
  const Pattern call{kSyncOrRename};
  const Pattern declaration{kDeclaration};
  std::map<std::string, std::string> sites;
  for (const auto& entry : std::filesystem::recursive_directory_iterator{LAMELLA_SOURCES}) {
    if (entry.path().extension() != ".cpp" && entry.path().extension() != ".h") continue;
    std::ifstream file{entry.path()};
    int number = 1;
    for (std::string line; std::getline(file, line); ++number) {
      if (line.find("sync") == std::string::npos && line.find("rename") == std::string::npos)
        continue;
      const std::string code = line.substr(0, line.find("//"));
      if (call.end_in(code.substr(declaration.end_in(code))) == 0) continue;
      sites[fmt::format("{}:{}", entry.path().lexically_relative(LAMELLA_SOURCES).native(),
                        number)] = line.substr(line.find_first_not_of(' '));
    }
  }
  return sites;
}

SiteFinder::SiteFinder() {
  auto [ours, theirs] = os::connected_pair(SOCK_STREAM);
  socket_ = std::move(ours);
  addr2line_ = os::Process::spawn({.arguments = {"addr2line", "--addresses", "--inlines", "--exe",
                                                 std::filesystem::read_symlink("/proc/self/exe")},
                                   .descriptors = {theirs.get(), theirs.get(), STDERR_FILENO}});
}

SiteFinder::~SiteFinder() {
  socket_ = {};
  addr2line_->wait();
}

// The answer for address 0 tells where the wanted one ends.
std::string SiteFinder::ask(std::uintptr_t offset) {
  os::write_all(socket_.get(), fmt::format("{:x}\n0\n", offset));
  const std::string end = fmt::format("\n0x{:016x}\n", 0);
  std::string text;
  for (;;) {
    const std::size_t at = text.find(end);
    if (at != std::string::npos && text.find('\n', at + end.size()) != std::string::npos) {
      return text.substr(0, at);
    }
    std::array<char, 4096> part{};
    const ssize_t got = ::read(socket_.get(), part.data(), part.size());
    if (got <= 0) fail(ErrorCode::failed, "addr2line has ended; install binutils");
    text.append(part.data(), got);
  }
}

const std::set<std::string>& SiteFinder::sites_at(void* caller) {
  const auto [entry, is_new] = known_.try_emplace(caller);
  Dl_info info{};
  link_map* object = nullptr;
  if (!is_new ||
      ::dladdr1(caller, &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP) == 0) {
    return entry->second;
  }
  const std::string_view library = object->l_name;
  if (library.find("libsqlite3") != std::string::npos) entry->second.insert("SQLite");
  if (!library.empty()) return entry->second;

  std::istringstream lines{ask(reinterpret_cast<std::uintptr_t>(caller) - object->l_addr - 1)};
  const std::string prefix = LAMELLA_SOURCES "/";
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(prefix)) continue;
    entry->second.insert(line.substr(prefix.size(), line.find(" (") - prefix.size()));
  }
  return entry->second;
}

std::set<std::string> SiteFinder::sites_of(const Event& event) {
  std::set<std::string> sites;
  for (void* caller : event.callers) sites.insert(sites_at(caller).begin(), sites_at(caller).end());
  if (sites.erase("SQLite") > 0) sites.insert("SQLite:" + event.text);
  return sites;
}

}  // namespace lamella::crash
