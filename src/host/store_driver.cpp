#include "host/store_driver.h"

#include <unistd.h>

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

store::Environment own_environment() {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return environment_of(entries);
}

}  // namespace lamella::host
