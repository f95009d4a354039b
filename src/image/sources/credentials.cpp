#include "image/sources/credentials.h"

#include <openssl/evp.h>

#include <cstdlib>

#include "image/sources/documents.h"
#include "image/sources/reference.h"
#include "os/process.h"
#include "os/tool.h"

namespace lamella::image {
namespace {

std::optional<os::Path> config_file() {
  const char* chosen = std::getenv("DOCKER_CONFIG");
  if (chosen != nullptr && *chosen != '\0') return os::Path{chosen} / "config.json";
  const char* home = std::getenv("HOME");
  if (home != nullptr) return os::Path{home} / ".docker" / "config.json";
  return std::nullopt;
}

std::string base64(std::string_view text) {
  std::string encoded((text.size() + 2) / 3 * 4 + 1, '\0');
  encoded.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(encoded.data()),
                                 reinterpret_cast<const unsigned char*>(text.data()),
                                 static_cast<int>(text.size())));
  return encoded;
}

// A helper that is missing or knows no login must not keep a public image from being pulled.
std::string ask_helper(const std::string& helper, const std::string& registry) {
  const auto program = os::find_program("docker-credential-" + helper);
  if (!program) return "";
  const os::ToolResult outcome = os::run_tool(
      {{*program, "get"}}, registry == kDockerHub ? "https://index.docker.io/v1/" : registry);
  return outcome.status == 0 ? base64(parse_helper_answer(outcome.output)) : "";
}

}  // namespace

std::string stored_login(const std::string& registry) {
  const auto file = config_file();
  if (!file || ::access(file->c_str(), F_OK) != 0) return "";
  const LoginEntry entry = parse_docker_config(os::read_file(*file), registry);
  const std::string login = entry.helper.empty() ? "" : ask_helper(entry.helper, registry);
  return login.empty() ? entry.auth.substr(0, entry.auth.find_first_of("\r\n")) : login;
}

}  // namespace lamella::image
