#include "store/compression.h"

#include <zstd.h>

#include <memory>

#include "os/error.h"
#include "store/bytes.h"

namespace lamella::store {
namespace {

constexpr int kLevel = 3;

}  // namespace

std::string compress(std::string_view bytes, Checksum checksum) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context{ZSTD_createCCtx(),
                                                                                  ZSTD_freeCCtx};
  if (!context) throw std::bad_alloc{};
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, kLevel);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, checksum == Checksum::added ? 1 : 0);
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  const std::size_t size =
      ZSTD_compress2(context.get(), frame.data(), frame.size(), bytes.data(), bytes.size());
  if (ZSTD_isError(size) != 0) {
    fail(ErrorCode::failed, "cannot compress: {}; free some memory", ZSTD_getErrorName(size));
  }
  frame.resize(size);
  return frame;
}

std::string decompress(std::string_view frame, std::size_t max_bytes) {
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context{ZSTD_createDCtx(),
                                                                                  ZSTD_freeDCtx};
  if (!context) throw std::bad_alloc{};
  // The codes for an unknown size and for an error are huge.
  const auto size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  expect_well_formed(size <= max_bytes);
  std::string bytes(size, '\0');
  expect_well_formed(
      ZSTD_decompressDCtx(context.get(), bytes.data(), size, frame.data(), frame.size()) == size);
  return bytes;
}

std::string skippable_frame(std::string_view bytes) {
  std::string frame;
  append(frame, std::uint32_t{ZSTD_MAGIC_SKIPPABLE_START});
  append_list(frame, bytes);
  return frame;
}

std::string_view skipped_bytes(std::string_view frames) {
  ByteReader reader{frames};
  // The code for an error is huge.
  reader.take(ZSTD_findFrameCompressedSize(frames.data(), frames.size()));
  if (reader.rest().empty()) return {};
  expect_well_formed(reader.read<std::uint32_t>() == ZSTD_MAGIC_SKIPPABLE_START);
  return reader.read_text();
}

}  // namespace lamella::store
