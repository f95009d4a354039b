#include "store/encrypted_backend.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "os/error.h"
#include "store/cipher.h"
#include "store/documents.h"
#include "store/layout.h"

namespace lamella::store {
namespace {

// Larger than any object, and small enough that the arithmetic on chunks cannot overflow.
constexpr std::uint64_t kBeyondAnyObject = std::uint64_t{1} << 48;

// Returns the tenant whose key an object is under. A ref or an intent says so only inside.
std::optional<std::string> tenant_by_name(const std::string& key) {
  if (key.starts_with(kRefsDirectory) || key.starts_with(kIntentsDirectory)) return std::nullopt;
  return Unit::of(key).value_or(Unit{}).tenant;
}

std::string tenant_by_content(const std::string& key, std::string_view bytes) {
  return key.starts_with(kRefsDirectory) ? decode_ref(bytes).tenant
                                         : decode_intent(bytes).ref.tenant;
}

bool is_pack_key(const std::string& key) {
  return Unit::of(key).value_or(Unit{}).kind == Unit::Kind::pack;
}

class EncryptedBackend final : public Backend {
 public:
  EncryptedBackend(std::shared_ptr<Backend> backend, std::shared_ptr<Keyring> keyring,
                   Traffic& traffic)
      : backend_(std::move(backend)), keyring_(std::move(keyring)), traffic_(traffic) {}

  std::optional<Object> get(const std::string& key, std::uint64_t max_bytes,
                            const Timeout& timeout) override {
    if (key == kFormatKey) return backend_->get(key, max_bytes, timeout);
    auto object =
        backend_->get(key, encrypted_size(std::min(max_bytes, kBeyondAnyObject)), timeout);
    if (object && !decrypt(keys_for(key, timeout), key, object->bytes) && !is_pack_key(key))
      object->bytes.clear();
    return object;
  }

  std::optional<std::string> get_range(const std::string& key, ByteRange range,
                                       const Timeout& timeout) override {
    if (key == kFormatKey) return backend_->get_range(key, range, timeout);
    const std::uint64_t offset = std::min(range.offset, kBeyondAnyObject);
    const std::uint64_t length = std::min(range.length, kBeyondAnyObject);
    const std::uint64_t first = offset / kChunkBytes;
    const std::uint64_t end = (offset + length + kChunkBytes - 1) / kChunkBytes;
    auto bytes = backend_->get_range(
        key, {first * kStoredChunkBytes, (end - first) * kStoredChunkBytes}, timeout);
    if (!bytes) return std::nullopt;
    const bool authentic =
        decrypt_chunks(keys_for(key, timeout), key, *bytes, first, offset % kChunkBytes);
    bytes->resize(authentic || is_pack_key(key) ? std::min(length, bytes->size()) : 0);
    return bytes;
  }

  // Callers ask this before they build on an object. One that a purge has missed is under a key
  // that is gone, so it must count as absent.
  bool exists(const std::string& key, const Timeout& timeout) override {
    const std::string tenant = tenant_by_name(key).value_or("");
    if (tenant.empty()) return backend_->exists(key, timeout);
    const auto start = backend_->get_range(key, {0, sizeof(KeyId)}, timeout);
    if (!start) return false;
    const auto present = key_to_build_on(tenant, timeout);
    return present && key_id_in(*start) == present->id();
  }

  std::optional<Version> put(const std::string& key, std::string_view bytes,
                             const Condition& condition, const Timeout& timeout) override {
    if (key == kFormatKey) return backend_->put(key, bytes, condition, timeout);
    const auto named = tenant_by_name(key);
    const std::string tenant = named ? *named : tenant_by_content(key, bytes);
    const SecretKey secret = key_to_write_with(tenant, timeout);
    if (!tenant.empty() && key.starts_with(kRefsDirectory)) require_kept(tenant, secret, timeout);
    return backend_->put(key, encrypt(secret, key, bytes), condition, timeout);
  }

  void remove(const std::string& key, const Timeout& timeout) override {
    backend_->remove(key, timeout);
  }

  void list(const std::string& prefix, const std::function<void(const Listed&)>& visit,
            const Timeout& timeout) override {
    const auto with_plain_size = [&](Listed listed) {
      if (listed.key != kFormatKey) listed.size = decrypted_size(listed.size);
      visit(listed);
    };
    backend_->list(prefix, with_plain_size, timeout);
  }

  std::string place_of(const std::string& key) const override { return backend_->place_of(key); }

 private:
  Link plain_link(const Timeout& timeout) const { return {*backend_, traffic_, timeout, false}; }

  // An unknown id may be that of a key which another host has just made, so the store is asked, but
  // only once for each read.
  FindKey keys_for(const std::string& key, const Timeout& timeout) {
    return [this, link = plain_link(timeout), wanted = tenant_by_name(key),
            asked = std::shared_ptr<const Keys>{}](const KeyId& id) mutable {
      auto keys = asked ? asked : keyring_->cached(link);
      if (!asked && !keys->tenants_by_id.contains(id)) keys = asked = keyring_->current(link);
      const auto found = keys->tenants_by_id.find(id);
      const bool fits = found != keys->tenants_by_id.end() && (!wanted || wanted == found->second);
      return fits ? keys->of(found->second) : std::nullopt;
    };
  }

  std::optional<SecretKey> key_to_build_on(const std::string& tenant, const Timeout& timeout) {
    const std::scoped_lock lock{mutex_};
    auto& key = tenant_keys_[tenant];
    if (!key) key = keyring_->current(plain_link(timeout))->of(tenant);
    return key;
  }

  SecretKey key_to_write_with(const std::string& tenant, const Timeout& timeout) {
    // The key for what has no tenant is never replaced.
    if (tenant.empty()) return keyring_->cached(plain_link(timeout))->by_tenant.at("");
    const std::scoped_lock lock{mutex_};
    auto& key = tenant_keys_[tenant];
    if (!key) key = keyring_->add_tenant(plain_link(timeout), tenant);
    return *key;
  }

  void require_kept(const std::string& tenant, const SecretKey& key, const Timeout& timeout) {
    if (keyring_->current(plain_link(timeout))->tenants_by_id.contains(key.id())) return;
    fail(ErrorCode::busy,
         "the tenant '{0}' was purged from the store during the upload; run 'lamella purge "
         "--tenant {0}' here too, or it is published again",
         tenant);
  }

  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Keyring> keyring_;
  Traffic& traffic_;
  std::mutex mutex_;
  // Each stays for the whole operation, so that no publication is split between two keys.
  std::map<std::string, std::optional<SecretKey>> tenant_keys_;
};

}  // namespace

std::shared_ptr<Backend> encrypted(std::shared_ptr<Backend> backend,
                                   std::shared_ptr<Keyring> keyring, Traffic& traffic) {
  if (!keyring) return backend;
  return std::make_shared<EncryptedBackend>(std::move(backend), std::move(keyring), traffic);
}

}  // namespace lamella::store
