#include "store/link.h"

namespace lamella::store {

std::optional<Object> Link::get(const std::string& key) const {
  ++traffic_->requests;
  auto object = backend_->get(key, kLargestObject, timeout_);
  if (object) traffic_->received_bytes += object->bytes.size();
  return object;
}

bool Link::exists(const std::string& key) const {
  ++traffic_->requests;
  return backend_->exists(key, timeout_);
}

std::optional<Version> Link::put(const std::string& key, std::string_view bytes,
                                 const Condition& condition) const {
  ++traffic_->requests;
  auto version = backend_->put(key, bytes, condition, timeout_);
  traffic_->sent_bytes += bytes.size();
  return version;
}

void Link::remove(const std::string& key) const {
  ++traffic_->requests;
  backend_->remove(key, timeout_);
}

std::vector<Listed> Link::list(const std::string& prefix) const {
  ++traffic_->requests;
  std::vector<Listed> found;
  backend_->list(prefix, [&](const Listed& one) { found.push_back(one); }, timeout_);
  return found;
}

std::string Link::require(const std::string& key) const {
  auto object = get(key);
  if (!object) fail_as_missing(key);
  return std::move(object->bytes);
}

std::string Link::require_range(const std::string& key, ByteRange range) const {
  ++traffic_->requests;
  auto bytes = backend_->get_range(key, range, timeout_);
  if (!bytes) fail_as_missing(key);
  traffic_->received_bytes += bytes->size();
  return std::move(*bytes);
}

void Link::fail_as_missing(const std::string& key) const {
  throw Damaged{key, true,
                format_error("{} is missing; run 'lamella verify --store'", place_of(key))};
}

void Link::fail_as(const std::string& key, const Malformed& malformed) const {
  if (dynamic_cast<const TooNew*>(&malformed) != nullptr) {
    fail(ErrorCode::unsupported, "{} {}; upgrade Lamella", place_of(key), malformed.what());
  }
  throw Damaged{
      key, false,
      format_error("{} {}; run 'lamella verify --store'", place_of(key), malformed.what())};
}

}  // namespace lamella::store
