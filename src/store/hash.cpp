#include "store/hash.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <memory>

#include "os/error.h"

namespace lamella::store {

Hash hash_of(std::string_view bytes) {
  // Looking the algorithm up, or making a context, takes as long as hashing a block.
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  thread_local const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context{
      EVP_MD_CTX_new(), EVP_MD_CTX_free};
  Hash hash{};
  if (!context || EVP_DigestInit_ex2(context.get(), algorithm, nullptr) != 1 ||
      EVP_DigestUpdate(context.get(), bytes.data(), bytes.size()) != 1 ||
      EVP_DigestFinal_ex(context.get(), hash.data(), nullptr) != 1) {
    fail(ErrorCode::unsupported, "OpenSSL offers no SHA-256; check its configuration");
  }
  return hash;
}

std::string hex_of(const Hash& hash) { return fmt::format("{:02x}", fmt::join(hash, "")); }

}  // namespace lamella::store
