// Who may use a socket or a file that we make for another program.
#pragma once
#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>

namespace lamella::os {

// What is left out stays as it would have been.
struct Ownership {
  std::optional<uid_t> user;
  std::optional<gid_t> group;
  std::optional<mode_t> mode;

  bool any() const { return user || group || mode; }
};

// Reads "USER[:GROUP]", by name or number, and an octal mode. Throws ErrorCode::invalid.
Ownership parse_ownership(const std::optional<std::string>& owner,
                          const std::optional<std::string>& mode);

// Refuses what this process could not give away. Throws Error.
void check_ownership(const Ownership& ownership);

// These throw Error. The descriptor may be an O_PATH one.
void give_file(int fd, const Ownership& ownership, const std::string& name);
// The directory may be the future owner's, so anything there but a socket of ours is refused.
void give_socket(const std::filesystem::path& path, const Ownership& ownership);

}  // namespace lamella::os
