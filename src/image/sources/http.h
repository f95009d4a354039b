#pragma once
#include <memory>
#include <vector>

#include "image/sources/stream.h"

namespace lamella::image {

// The answer to a GET, whose body arrives as it is read. Calls throw Error.
class HttpResponse : public Stream {
 public:
  virtual long status() const = 0;
  // Of the last answer, after any redirects.
  virtual std::vector<std::string> headers(const char* name) const = 0;
  virtual std::string url() const = 0;
};

// Keeps connections open between requests. Threads: one at a time, responses included.
class HttpClient {
 public:
  // Without `plain_http`, no request or redirect may use anything but HTTPS.
  explicit HttpClient(bool plain_http);
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  // Follows redirects, and takes Authorization to no other host or port. A server that says it is
  // busy is asked again a few times.
  std::unique_ptr<HttpResponse> get(const std::string& url,
                                    const std::vector<std::string>& headers);

 private:
  bool plain_http_;
  void* transfers_ = nullptr;
};

// For a query.
std::string url_escaped(std::string_view text);

}  // namespace lamella::image
