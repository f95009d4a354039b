#include "store/backends/signature.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <array>
#include <utility>

#include "store/backends/text.h"

namespace lamella::store::backends {
namespace {

using Digest = std::array<unsigned char, 32>;

std::string hex_of(const Digest& digest) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : digest) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

template <typename Key>
Digest hmac(const Key& key, std::string_view text) {
  Digest digest{};
  ensure(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
              reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data(),
              nullptr) != nullptr);
  return digest;
}

std::string timestamp_of(std::time_t time) {
  std::tm parts{};
  ::gmtime_r(&time, &parts);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y%m%dT%H%M%SZ", &parts)};
}

}  // namespace

std::string sha256_hex(std::string_view bytes) {
  Digest digest{};
  ensure(EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr) ==
         1);
  return hex_of(digest);
}

std::string query_string(const Fields& parameters) {
  std::string query;
  for (const auto& [name, value] : parameters) {
    query += fmt::format("{}{}={}", query.empty() ? "" : "&", name, url_encoded(value));
  }
  return query;
}

Fields signed_headers(Signable request, const Credentials& credentials, const std::string& region,
                      std::time_t now) {
  Fields headers = std::move(request.headers);
  const std::string timestamp = timestamp_of(now);
  headers["x-amz-date"] = timestamp;
  if (!credentials.token.empty()) headers["x-amz-security-token"] = credentials.token;

  std::string lines;
  std::string names;
  for (const auto& [name, value] : headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names += names.empty() ? name : ';' + name;
  }
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, request.path, request.query, lines,
                  names, headers.at("x-amz-content-sha256"));
  const std::string day = timestamp.substr(0, 8);
  const std::string scope = fmt::format("{}/{}/s3/aws4_request", day, region);
  const Digest key =
      hmac(hmac(hmac(hmac("AWS4" + credentials.secret, day), region), "s3"), "aws4_request");
  const Digest signature = hmac(
      key, fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", timestamp, scope, sha256_hex(canonical)));
  headers["authorization"] =
      fmt::format("AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}",
                  credentials.key_id, scope, names, hex_of(signature));
  return headers;
}

}  // namespace lamella::store::backends
