#include "api/error_text.h"

#include <nlohmann/json.hpp>

#include "os/error_code.h"

namespace lamella::api {

std::string line_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

Json error_json(const std::exception& error) {
  return {{"code", name_of(code_of(error))}, {"message", error.what()}};
}

std::string error_text(const std::exception& error) {
  return line_of({{"error", error_json(error)}});
}

}  // namespace lamella::api
