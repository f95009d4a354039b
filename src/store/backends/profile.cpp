#include "store/backends/profile.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "os/encoding.h"
#include "os/files.h"
#include "os/printable.h"
#include "store/backends/text.h"

namespace lamella::store::backends {
namespace {

using Sections = std::map<std::string, Profile::Settings>;

constexpr std::size_t kNowhere = std::string_view::npos;

std::string_view unquoted(std::string_view text) {
  const bool quoted = text.size() >= 2 && text.front() == text.back() &&
                      (text.front() == '"' || text.front() == '\'');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

std::string_view without_comment(std::string_view text) {
  for (const char* mark : {" #", "\t#", " ;", "\t;"}) text = text.substr(0, text.find(mark));
  return trimmed(text);
}

// "[profile  work]" and "[work]" both give "work", and "[services x]" gives "services x".
std::string section_name(std::string_view header) {
  header = trimmed(header);
  const std::size_t space = header.find_first_of(" \t");
  if (space == kNowhere) return std::string{unquoted(header)};
  const std::string kind{header.substr(0, space)};
  const std::string name{unquoted(trimmed(header.substr(space)))};
  return kind == "profile" ? name : kind + ' ' + name;
}

class SectionReader {
 public:
  // False if the line has no meaning.
  bool take(std::string_view raw) {
    const std::string_view line = trimmed(raw);
    if (line.empty() || line.front() == '#' || line.front() == ';') return true;
    if (line.front() == '[') {
      const std::size_t end = line.find(']');
      if (end == kNowhere) return false;
      section_ = &sections_[section_name(line.substr(1, end - 1))];
      parent_.clear();
      return true;
    }
    const std::size_t mark = line.find_first_of("=:");
    if (mark == kNowhere || section_ == nullptr) return false;
    assign(lowered(trimmed(line.substr(0, mark))), line.substr(mark + 1),
           raw.find_first_not_of(" \t"));
    return true;
  }

  const Sections& sections() const { return sections_; }

 private:
  void assign(const std::string& key, std::string_view text, std::size_t indent) {
    // A command keeps its quotes and its comment for the shell.
    const std::string_view value =
        key == "credential_process" ? trimmed(text) : unquoted(without_comment(text));
    if (!parent_.empty() && indent > parent_indent_) {
      (*section_)[parent_ + '.' + key] = value;
      return;
    }
    (*section_)[key] = value;
    parent_ = value.empty() ? key : "";
    parent_indent_ = indent;
  }

  Sections sections_;
  Profile::Settings* section_ = nullptr;
  // The setting without a value under which deeper lines are nested.
  std::string parent_;
  std::size_t parent_indent_ = 0;
};

Sections read_sections(const std::string& path) {
  std::string text;
  try {
    if (!path.empty()) text = os::read_file(path);
  } catch (const Error& error) {
    if (error.system_error() != ENOENT && error.system_error() != ENOTDIR) throw;
  }
  if (text.find('\0') != kNowhere) {
    fail(ErrorCode::invalid, "{} is not UTF-8 text; save it as UTF-8", printable(path));
  }
  text = without_byte_order_mark(text);
  if (text.find('\n') == kNowhere) std::ranges::replace(text, '\r', '\n');

  SectionReader reader;
  std::size_t number = 0;
  for (const std::string_view line : split(text, '\n')) {
    ++number;
    if (reader.take(line)) continue;
    // The line itself may hold a secret.
    fail(ErrorCode::invalid,
         "line {} of {} is not understood; write [PROFILE], and NAME = VALUE lines under it",
         number, printable(path));
  }
  return reader.sections();
}

std::string shared_file(const Environment& environment, const char* variable, const char* name) {
  const std::string given = value_of(environment, variable);
  if (!given.empty()) return home_expanded(given, environment);
  const std::string home = value_of(environment, "HOME");
  return home.empty() ? "" : fmt::format("{}/.aws/{}", home, name);
}

}  // namespace

std::string value_of(const std::map<std::string, std::string>& values, const std::string& name) {
  const auto found = values.find(name);
  return found == values.end() ? "" : std::string{trimmed(found->second)};
}

std::string home_expanded(const std::string& path, const Environment& environment) {
  return path.starts_with("~/") ? value_of(environment, "HOME") + path.substr(1) : path;
}

std::string Profile::setting(const std::string& key) const {
  std::string value = value_of(credentials, key);
  return value.empty() ? value_of(config, key) : value;
}

Profile read_profile(const Environment& environment) {
  const std::string credentials_file =
      shared_file(environment, "AWS_SHARED_CREDENTIALS_FILE", "credentials");
  const std::string config_file = shared_file(environment, "AWS_CONFIG_FILE", "config");
  Sections credentials = read_sections(credentials_file);
  Sections config = read_sections(config_file);

  std::string name = value_of(environment, "AWS_PROFILE");
  if (name.empty()) name = "default";
  if (name != "default" && !credentials.contains(name) && !config.contains(name)) {
    fail(ErrorCode::invalid, "there is no AWS profile '{}' in '{}' or '{}'; check AWS_PROFILE",
         printable(name), printable(credentials_file), printable(config_file));
  }
  Profile profile{name, std::move(credentials[name]), std::move(config[name])};
  profile.services = std::move(config["services " + profile.setting("services")]);
  return profile;
}

}  // namespace lamella::store::backends
