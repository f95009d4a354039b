#include "store/backends/s3.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>
#include <vector>

#include "os/files.h"
#include "store/backends/keys.h"
#include "store/backends/s3_client.h"
#include "store/backends/text.h"
#include "store/backends/xml.h"

namespace lamella::store::backends {
namespace {

using Outcome = S3Response::Outcome;

constexpr std::chrono::milliseconds kFirstS3Pause{50};
constexpr std::uint64_t kMaxPageBytes = std::uint64_t{16} << 20;
// Beyond any object, and within what a server can parse.
constexpr std::uint64_t kLastOffset = std::uint64_t{1} << 62;
// Tells a put's own object from one with the same bytes that another host wrote.
constexpr const char* kWriteIdHeader = "x-amz-meta-lamella-write";

[[noreturn]] void fail_not_s3(const Attempts& attempts, std::string_view fault) {
  fail(ErrorCode::failed, "cannot {}: the answer {}; check that the endpoint is an S3 server",
       attempts.action(), fault);
}

Version etag_of(const HttpResponse& response, const Attempts& attempts) {
  Version etag = response.header("etag");
  if (etag.empty()) fail_not_s3(attempts, "has no ETag");
  return etag;
}

// Whether the body is the range, or as much of it as the object has.
bool answers_range(const HttpResponse& response, ByteRange range) {
  if (response.oversized) return false;
  // A range that covers the object may be answered with the object.
  if (response.status == 200) return range.offset == 0;
  const std::string stated = response.header("content-range");
  const auto size = parse_count(std::string_view{stated}.substr(stated.find('/') + 1));
  if (response.status != 206 || !size || *size < range.offset) return false;
  const std::uint64_t length = std::min(range.length, *size - range.offset);
  if (response.body.size() != length) return false;
  return length == 0 ||
         stated == fmt::format("bytes {}-{}/{}", range.offset, range.offset + length - 1, *size);
}

class S3Backend final : public Backend {
 public:
  S3Backend(S3Settings settings, const Environment& environment)
      : client_(std::move(settings), environment) {}

  std::optional<Object> get(const std::string& key, std::uint64_t max_bytes,
                            const Timeout& timeout) override {
    S3Request request = request_for("GET", key);
    request.max_bytes = max_bytes;
    Attempts attempts = start("read", key, timeout);
    S3Response response = client_.send(request, attempts);
    if (response.outcome == Outcome::no_such_key) return std::nullopt;
    Version version = etag_of(response.http, attempts);
    if (response.http.status != 200) fail_not_s3(attempts, "is not the whole object");
    if (response.http.oversized) fail_oversized(place_of(key), max_bytes);
    return Object{std::move(response.http.body), std::move(version)};
  }

  std::optional<std::string> get_range(const std::string& key, ByteRange range,
                                       const Timeout& timeout) override {
    if (range.length == 0) {
      return exists(key, timeout) ? std::optional<std::string>{""} : std::nullopt;
    }
    range = {std::min(range.offset, kLastOffset), std::min(range.length, kLastOffset)};
    Attempts attempts = start("read", key, timeout);
    S3Response response = client_.send(request_for(key, range), attempts);
    if (response.outcome == Outcome::no_such_key) return std::nullopt;
    if (response.outcome == Outcome::beyond_end) return "";
    if (!answers_range(response.http, range)) fail_not_s3(attempts, "is not the range asked for");
    return std::move(response.http.body);
  }

  // Not by HEAD, whose answer cannot tell a missing key from a missing bucket, nor say that a token
  // has expired.
  bool exists(const std::string& key, const Timeout& timeout) override {
    Attempts attempts = start("read", key, timeout);
    const S3Response response = client_.send(request_for(key, {0, 1}), attempts);
    if (response.outcome == Outcome::done) etag_of(response.http, attempts);
    return response.outcome != Outcome::no_such_key;
  }

  std::optional<Version> put(const std::string& key, std::string_view bytes,
                             const Condition& condition, const Timeout& timeout) override {
    S3Request request = request_for("PUT", key);
    request.body = bytes;
    request.headers = {{"content-type", "application/octet-stream"}};
    if (const std::string& kms_key = client_.settings().kms_key; !kms_key.empty()) {
      request.headers["x-amz-server-side-encryption"] = "aws:kms";
      request.headers["x-amz-server-side-encryption-aws-kms-key-id"] = kms_key;
    }
    Attempts attempts = start("write", key, timeout);
    if (condition.kind == Condition::Kind::unchanged) {
      return replace(key, request, condition.version, attempts);
    }
    if (condition.kind == Condition::Kind::absent) request.headers["if-none-match"] = "*";
    auto version = write(key, request, attempts);
    if (!version && condition.kind == Condition::Kind::always) {
      fail_not_s3(attempts, "refuses a plain write");
    }
    return version;
  }

  void remove(const std::string& key, const Timeout& timeout) override {
    Attempts attempts = start("remove", key, timeout);
    client_.send(request_for("DELETE", key), attempts);
  }

  void list(const std::string& prefix, const std::function<void(const Listed&)>& visit,
            const Timeout& timeout) override {
    check_prefix(prefix);
    // Without encoding, someone else's key could hold a character that XML cannot.
    S3Request request{.method = "GET",
                      .query = {{"encoding-type", "url"},
                                {"list-type", "2"},
                                {"prefix", client_.settings().prefix + prefix}},
                      .max_bytes = kMaxPageBytes};
    for (std::set<std::string> tokens;;) {
      Attempts attempts = start("list", prefix, timeout);
      const Page page = read_page(client_.send(request, attempts).http, prefix, attempts);
      for (const Listed& object : page.objects) visit(object);
      if (!page.next) return;
      if (page.next->empty() || !tokens.insert(*page.next).second) {
        fail_not_s3(attempts, "has no next page");
      }
      request.query["continuation-token"] = *page.next;
    }
  }

  std::string place_of(const std::string& key) const override {
    const S3Settings& settings = client_.settings();
    std::string place = fmt::format("s3://{}/{}{}", settings.bucket, settings.prefix, key);
    if (key.empty()) place.pop_back();
    return place;
  }

 private:
  struct Page {
    std::vector<Listed> objects;
    std::optional<std::string> next;
  };

  // How the server wants the ETag in If-Match.
  enum class EtagForm : std::uint8_t { unknown, as_given, bare };

  // Returns nothing if the request's condition failed.
  std::optional<Version> write(const std::string& key, S3Request request, Attempts& attempts) {
    const std::string write_id = os::random_hex(24);
    request.headers[kWriteIdHeader] = write_id;
    const S3Response response = client_.send(request, attempts);
    if (response.outcome == Outcome::done) return etag_of(response.http, attempts);
    if (!response.repeated) return std::nullopt;

    const S3Response there = client_.send(request_for("HEAD", key), attempts);
    if (there.http.header(kWriteIdHeader) != write_id) return std::nullopt;
    return etag_of(there.http, attempts);
  }

  // Ceph RGW gives ETags in quotes, and then matches them only without. Another server might ignore
  // a bare ETag as malformed, so that form is sent only once the server has refused a right one.
  std::optional<Version> replace(const std::string& key, S3Request request, const Version& etag,
                                 Attempts& attempts) {
    const bool is_quoted = etag.size() > 2 && etag.starts_with('"') && etag.ends_with('"');
    // No object has such a version, and an empty header would be no condition at all.
    if (!is_word(etag, "\"-_.:+/=")) return std::nullopt;
    const auto write_as = [&](EtagForm form) {
      request.headers["if-match"] =
          form == EtagForm::bare && is_quoted ? etag.substr(1, etag.size() - 2) : etag;
      auto version = write(key, request, attempts);
      if (version) etag_form_ = form;
      return version;
    };
    if (const EtagForm known = etag_form_; known != EtagForm::unknown) return write_as(known);
    if (auto version = write_as(EtagForm::as_given); version || !is_quoted) return version;
    if (client_.send(request_for("HEAD", key), attempts).http.header("etag") != etag)
      return std::nullopt;
    return write_as(EtagForm::bare);
  }

  Attempts start(std::string_view verb, const std::string& key, const Timeout& timeout) const {
    return {timeout, fmt::format("{} {}", verb, place_of(key)), kFirstS3Pause};
  }

  S3Request request_for(const char* method, const std::string& key) const {
    check_key(key);
    return {.method = method, .object = client_.settings().prefix + key};
  }

  S3Request request_for(const std::string& key, ByteRange range) const {
    S3Request request = request_for("GET", key);
    request.headers["range"] =
        fmt::format("bytes={}-{}", range.offset, range.offset + (range.length - 1));
    request.max_bytes = range.length;
    return request;
  }

  // A page that is not wholly understood is an error: a key left out could pass for garbage.
  Page read_page(const HttpResponse& response, const std::string& wanted,
                 const Attempts& attempts) const {
    const auto document = parse_xml(response.body);
    const std::string truncated = document ? document->text_of("IsTruncated") : "";
    if ((truncated != "true" && truncated != "false") || document->name != "ListBucketResult") {
      fail_not_s3(attempts, "is no listing");
    }
    const std::string& prefix = client_.settings().prefix;
    const bool encoded = document->text_of("EncodingType") == "url";
    Page page;
    for (const XmlElement& entry : document->children) {
      if (entry.name != "Contents") continue;
      std::string key = encoded ? url_decoded(entry.text_of("Key")) : entry.text_of("Key");
      const auto size = parse_count(entry.text_of("Size"));
      if (!size || !key.starts_with(prefix + wanted)) fail_not_s3(attempts, "has a bad entry");
      key.erase(0, prefix.size());
      if (!is_key(key)) continue;
      page.objects.push_back(
          {std::move(key), *size, parse_time(entry.text_of("LastModified")).value_or(0)});
    }
    if (truncated == "true") page.next = document->text_of("NextContinuationToken");
    return page;
  }

  S3Client client_;
  std::atomic<EtagForm> etag_form_ = EtagForm::unknown;
};

}  // namespace

std::unique_ptr<Backend> open_s3(std::string_view location, const Environment& environment) {
  return std::make_unique<S3Backend>(read_s3_settings(location, environment), environment);
}

}  // namespace lamella::store::backends
