#include "image/sources/digest.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <span>

#include "os/error.h"

namespace lamella::image {
namespace {

constexpr std::size_t kPrefixBytes = 7;

}  // namespace

class VerifiedStream::Hash {
 public:
  explicit Hash(std::string expected) : expected_(std::move(expected)) {
    ensure(is_digest(expected_));
    const EVP_MD* kind = expected_.starts_with("sha256:") ? EVP_sha256() : EVP_sha512();
    if (!context_ || EVP_DigestInit_ex(context_.get(), kind, nullptr) != 1) {
      fail(ErrorCode::failed, "OpenSSL cannot compute a digest; check its configuration");
    }
  }

  void add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  void check() {
    if (actual_.empty()) {
      std::array<unsigned char, EVP_MAX_MD_SIZE> sum{};
      unsigned length = 0;
      EVP_DigestFinal_ex(context_.get(), sum.data(), &length);
      actual_ = fmt::format("{}{:02x}", expected_.substr(0, kPrefixBytes),
                            fmt::join(std::span(sum).first(length), ""));
    }
    if (actual_ != expected_) {
      fail(ErrorCode::damaged, "its digest is {} and should be {}; fetch or build the image again",
           actual_, expected_);
    }
  }

 private:
  std::string expected_;
  std::string actual_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

bool is_digest(std::string_view text) {
  const std::size_t digits = text.starts_with("sha256:") ? 64 : 128;
  return (text.starts_with("sha256:") || text.starts_with("sha512:")) &&
         text.size() == kPrefixBytes + digits &&
         text.find_first_not_of("0123456789abcdef", kPrefixBytes) == std::string_view::npos;
}

void verify(std::string_view bytes, const std::string& digest) {
  VerifiedStream::Hash hash(digest);
  hash.add(bytes);
  hash.check();
}

VerifiedStream::VerifiedStream(Stream& from, std::string digest, std::optional<std::uint64_t> size)
    : from_(from), hash_(std::make_unique<Hash>(std::move(digest))), size_(size) {}

VerifiedStream::~VerifiedStream() = default;

std::string_view VerifiedStream::next() {
  const std::string_view bytes = from_.next();
  seen_ += bytes.size();
  if (size_ && seen_ > *size_) {
    fail(ErrorCode::damaged,
         "it is longer than the {} bytes that its manifest says; fetch or build the image again",
         *size_);
  }
  if (!bytes.empty()) {
    hash_->add(bytes);
    return bytes;
  }
  if (size_ && seen_ < *size_) {
    fail(ErrorCode::damaged, "it is truncated, at {} of {} bytes; fetch or build the image again",
         seen_, *size_);
  }
  hash_->check();
  return {};
}

}  // namespace lamella::image
