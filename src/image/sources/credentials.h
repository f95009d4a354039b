#pragma once
#include <string>

namespace lamella::image {

// "user:password" in Base64, as `docker login` left it in $DOCKER_CONFIG or ~/.docker or with a
// credential helper. Empty if there is none. Throws Error.
std::string stored_login(const std::string& registry);

}  // namespace lamella::image
