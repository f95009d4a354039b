#include "api/error_text.h"

#include <nlohmann/json.hpp>

#include "os/error_code.h"

namespace lamella::api {

std::string line_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string error_text(const std::exception& error) {
  return line_of({{"error", {{"code", name_of(code_of(error))}, {"message", error.what()}}}});
}

}  // namespace lamella::api
