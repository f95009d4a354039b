#pragma once
#include "image/sources/http.h"
#include "image/sources/image_source.h"
#include "image/sources/reference.h"

namespace lamella::image {

// One repository of an OCI registry. It logs in when asked to, and again when a token expires.
class Registry final : public Blobs {
 public:
  Registry(Reference reference, bool plain_http);

  // The one that the reference names, verified if that is by digest.
  Manifest top_manifest();
  std::unique_ptr<Stream> open_blob(const std::string& digest) override;
  std::unique_ptr<Stream> open_manifest(const std::string& version) override;

 private:
  std::unique_ptr<HttpResponse> get(const std::string& path, std::string_view accept);
  bool log_in(const HttpResponse& refusal);
  std::string fetch_token(Challenge challenge);
  [[noreturn]] void fail_with(long status, const std::string& what) const;

  Reference reference_;
  std::string base_;
  HttpClient http_;
  std::optional<std::string> login_;
  std::string authorization_;
};

}  // namespace lamella::image
