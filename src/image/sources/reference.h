// The texts of the registry protocol. Nothing here does any I/O.
#pragma once
#include <map>
#include <string>
#include <string_view>

namespace lamella::image {

inline constexpr std::string_view kDockerHub = "registry-1.docker.io";

struct Reference {
  // A host, perhaps with a port.
  std::string registry;
  std::string repository;
  // A digest, or else a tag.
  std::string version;

  bool operator==(const Reference&) const = default;
};

// Reads [HOST[:PORT]/]NAME[:TAG][@DIGEST] with Docker's defaults. Throws ErrorCode::invalid.
Reference parse_reference(std::string_view text);

// The registry that a key in Docker's config file stands for.
std::string registry_of_login(std::string_view key);

// A WWW-Authenticate header. The scheme and the parameters' names are in lower case.
struct Challenge {
  std::string scheme;
  std::map<std::string, std::string> parameters;
};
Challenge parse_challenge(std::string_view header);

}  // namespace lamella::image
