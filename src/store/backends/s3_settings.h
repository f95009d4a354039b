#pragma once
#include <optional>
#include <string>
#include <string_view>

#include "store/connect.h"

namespace lamella::store::backends {

// Where a bucket's requests go.
struct Endpoint {
  std::string url() const { return (tls ? "https://" : "http://") + host + path; }

  bool tls = true;
  // With its port, unless that is the usual one.
  std::string host;
  // Encoded. Empty, or starts with '/' and does not end with one.
  std::string path;
};

// Nothing here is secret.
struct S3Settings {
  // The bucket's own address, were it in `in_region`.
  Endpoint bucket_endpoint(const std::string& in_region) const;

  std::string bucket;
  // Empty, or ends in '/'.
  std::string prefix;
  std::string region;
  // None for AWS.
  std::optional<Endpoint> endpoint;
  // Empty for the system's authorities.
  std::string ca_bundle;
};

bool is_region(std::string_view text);

// `location` starts with s3://. Throws Error.
S3Settings read_s3_settings(std::string_view location, const Environment& environment);

}  // namespace lamella::store::backends
