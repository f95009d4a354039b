#pragma once
#include <archive.h>

#include <exception>
#include <memory>

#include "image/sources/stream.h"
#include "os/error.h"
#include "os/printable.h"

namespace lamella::image {

// A libarchive reader. What its stream throws waits here, as it must not unwind through C.
class ArchiveHandle {
 public:
  // `what` names the format in a message.
  explicit ArchiveHandle(std::string_view what) : what_(what) {
    if (!archive_) throw std::bad_alloc();
  }
  ArchiveHandle(const ArchiveHandle&) = delete;
  ArchiveHandle& operator=(const ArchiveHandle&) = delete;

  archive* get() const { return archive_.get(); }

  void open(Stream& from) {
    from_ = &from;
    check(archive_read_open(get(), this, nullptr, read, nullptr));
  }

  // Takes the result of every library call. False at the end.
  bool check(int result) const {
    if (failure_) std::rethrow_exception(failure_);
    if (result == ARCHIVE_OK || result == ARCHIVE_EOF) return result == ARCHIVE_OK;
    fail(ErrorCode::damaged, "the {} is damaged or truncated ({}); fetch or build it again", what_,
         printable(complaint()));
  }

  std::string_view complaint() const {
    const char* text = archive_error_string(get());
    return text != nullptr ? text : "unreadable";
  }

 private:
  static la_ssize_t read(archive* /*archive*/, void* handle, const void** out) noexcept {
    auto& self = *static_cast<ArchiveHandle*>(handle);
    try {
      const std::string_view bytes = self.from_->next();
      *out = bytes.data();
      return static_cast<la_ssize_t>(bytes.size());
    } catch (...) {
      self.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  std::string_view what_;
  Stream* from_ = nullptr;
  std::exception_ptr failure_;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
};

}  // namespace lamella::image
