#include "image/sources/reference.h"

#include <algorithm>
#include <cctype>

#include "image/sources/digest.h"
#include "os/error.h"

namespace lamella::image {
namespace {

bool is_made_of(std::string_view text, std::string_view besides_letters_and_digits) {
  return !text.empty() && std::ranges::all_of(text, [&](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           besides_letters_and_digits.find(static_cast<char>(letter)) != std::string_view::npos;
  });
}

std::string lower_case(std::string_view text) {
  std::string lower;
  for (const unsigned char letter : text) lower += static_cast<char>(std::tolower(letter));
  return lower;
}

bool is_repository(const std::string& name) {
  const std::string framed = "/" + name + "/";
  return is_made_of(name, "._-/") && name == lower_case(name) &&
         framed.find("//") == std::string::npos && framed.find("/.") == std::string::npos;
}

// Removes and returns all before the first of `stops`.
std::string_view take_until(std::string_view& text, std::string_view stops) {
  const std::string_view taken = text.substr(0, text.find_first_of(stops));
  text.remove_prefix(taken.size());
  return taken;
}

void skip(std::string_view& text, std::string_view letters) {
  text.remove_prefix(std::min(text.find_first_not_of(letters), text.size()));
}

std::string take_value(std::string_view& text) {
  if (!text.starts_with('"')) return std::string{take_until(text, ", ")};
  std::string value;
  std::size_t at = 1;
  for (; at < text.size() && text[at] != '"'; ++at) {
    if (text[at] == '\\' && at + 1 < text.size()) ++at;
    value += text[at];
  }
  text.remove_prefix(std::min(at + 1, text.size()));
  return value;
}

}  // namespace

Reference parse_reference(std::string_view text) {
  std::string_view name = take_until(text, "@");
  Reference reference{.registry = std::string{kDockerHub}, .version = "latest"};
  const std::string_view first = name.substr(0, name.find('/'));
  if (first != name && (first == "localhost" || first.find_first_of(".:") != std::string::npos)) {
    reference.registry = registry_of_login(first);
    name.remove_prefix(first.size() + 1);
  }
  reference.repository = take_until(name, ":");
  if (!name.empty()) reference.version = name.substr(1);
  // The message leaves the text out, since it may be user:password@host.
  if (!is_made_of(reference.registry, ".-:[]") || !is_repository(reference.repository) ||
      !is_made_of(reference.version, "._-") || reference.version.starts_with('.') ||
      (!text.empty() && !is_digest(text.substr(1)))) {
    fail(ErrorCode::invalid,
         "that is not an image's name; write docker://[HOST/]NAME[:TAG][@DIGEST], with NAME in "
         "lower case");
  }
  if (!text.empty()) reference.version = text.substr(1);
  if (reference.registry == kDockerHub && reference.repository.find('/') == std::string::npos) {
    reference.repository.insert(0, "library/");
  }
  return reference;
}

std::string registry_of_login(std::string_view key) {
  if (const auto scheme = key.find("://"); scheme != std::string::npos)
    key.remove_prefix(scheme + 3);
  const std::string_view host = take_until(key, "/");
  return std::string{host == "docker.io" || host == "index.docker.io" ? kDockerHub : host};
}

Challenge parse_challenge(std::string_view header) {
  skip(header, " ");
  Challenge challenge{lower_case(take_until(header, " "))};
  for (skip(header, ", "); !header.empty(); skip(header, ", ")) {
    const std::string name = lower_case(take_until(header, "= "));
    skip(header, "= ");
    challenge.parameters.emplace(name, take_value(header));
  }
  return challenge;
}

}  // namespace lamella::image
