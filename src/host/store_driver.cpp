#include "host/store_driver.h"

#include <unistd.h>

#include <cstdlib>
#include <vector>

namespace lamella::host {

store::Environment environment_of(std::span<const std::string> entries) {
  store::Environment environment;
  for (const std::string& entry : entries) {
    const std::size_t equals = entry.find('=');
    if (equals != std::string::npos)
      environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return environment;
}

const store::Environment& own_environment() {
  static const store::Environment environment = [] {
    std::vector<std::string> entries;
    for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
    for (const char* name : {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"})
      ::unsetenv(name);
    return environment_of(entries);
  }();
  return environment;
}

}  // namespace lamella::host
