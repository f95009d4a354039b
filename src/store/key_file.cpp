#include "store/key_file.h"

#include <sys/stat.h>

#include <cerrno>
#include <string>
#include <string_view>

#include "os/encoding.h"
#include "os/error.h"
#include "os/printable.h"

namespace lamella::store {
namespace {

constexpr std::size_t kKeyDigits = 2 * sizeof(SecretKey::Bytes);
constexpr std::size_t kLargestKeyFile = 4096;

// Editors add a byte order mark and line ends, `xxd -p` wraps its lines, and PowerShell writes
// UTF-16, in which each digit comes with a zero byte.
std::string digits_in(std::string text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text.erase(0, 2);
    std::erase(text, '\0');
  }
  text = without_byte_order_mark(text);
  std::erase_if(text, [](char letter) {
    return std::string_view{" \t\r\n"}.find(letter) != std::string_view::npos;
  });
  return text;
}

}  // namespace

SecretKey read_key_file(const os::Path& path) {
  const std::string shown = printable(path.native());
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    const int cause = errno;
    if (const std::string name = path.filename(); name.size() == kKeyDigits && from_hex(name))
      fail(ErrorCode::invalid, "the key file's name looks like a key; give the path of a file");
    throw system_failure(cause, "cannot read the key file {}", shown);
  }
  if (!S_ISREG(status.st_mode)) {
    fail(ErrorCode::invalid,
         "the key file {} is not a regular file; give one that the daemon can read at each start",
         shown);
  }
  const auto size = static_cast<std::size_t>(status.st_size);
  const bool may_be_key = size >= kKeyDigits && size <= kLargestKeyFile;
  const auto key = from_hex(may_be_key ? digits_in(os::read_file(path)) : "");
  SecretKey::Bytes bytes{};
  if (!key || key->size() != bytes.size()) {
    fail(ErrorCode::invalid,
         "the key file {} must hold 64 hex digits and nothing else; 'openssl rand -hex 32' makes a "
         "key",
         shown);
  }
  key->copy(bytes.data(), bytes.size());
  return SecretKey{bytes};
}

}  // namespace lamella::store
