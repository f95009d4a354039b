#include "api/fields.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "os/error.h"

namespace lamella::api {
namespace {

[[noreturn]] void refuse(const char* key, std::string_view expected) {
  fail(ErrorCode::invalid, "the field '{}' is missing or wrong; give {}", key, expected);
}

}  // namespace

Fields::Fields(const Json& body, std::initializer_list<std::string_view> known) : body_(body) {
  if (!body.is_object()) fail(ErrorCode::invalid, "the body is not a JSON object; send one");
  for (const auto& field : body.items()) {
    if (std::ranges::count(known, field.key()) == 0) {
      fail(ErrorCode::invalid,
           "the field '{}' is unknown; leave it out, or run 'lamella shutdown' after an upgrade",
           field.key());
    }
  }
}

const Json* Fields::find(const char* key) const {
  const auto found = body_.find(key);
  return found == body_.end() || found->is_null() ? nullptr : &*found;
}

std::string Fields::text(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr || !value->is_string()) refuse(key, "a string");
  return *value;
}

std::optional<std::string> Fields::maybe_text(const char* key) const {
  return find(key) != nullptr ? std::optional{text(key)} : std::nullopt;
}

std::vector<std::string> Fields::texts(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr || !value->is_array() || !std::ranges::all_of(*value, &Json::is_string)) {
    refuse(key, "a list of strings");
  }
  return *value;
}

os::Path Fields::path(const char* key) const {
  const std::string spelled = text(key);
  if (!spelled.starts_with('/') || spelled.find('\0') != std::string::npos) {
    refuse(key, "an absolute path");
  }
  return os::Path{spelled}.lexically_normal();
}

std::uint64_t Fields::number(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr || !value->is_number_unsigned()) refuse(key, "a whole number, not negative");
  return *value;
}

std::optional<std::uint64_t> Fields::maybe_number(const char* key) const {
  return find(key) != nullptr ? std::optional{number(key)} : std::nullopt;
}

std::optional<std::chrono::milliseconds> Fields::maybe_milliseconds(const char* key) const {
  constexpr std::uint64_t kMost = std::chrono::years{10} / std::chrono::milliseconds{1};
  const auto count = maybe_number(key);
  if (count > kMost) refuse(key, "milliseconds, of ten years at most");
  return count ? std::optional{std::chrono::milliseconds{*count}} : std::nullopt;
}

bool Fields::flag(const char* key) const {
  const Json* value = find(key);
  if (value != nullptr && !value->is_boolean()) refuse(key, "true or false");
  return value != nullptr && value->get<bool>();
}

}  // namespace lamella::api
