#pragma once
#include <string>
#include <string_view>

namespace lamella::store {

enum class Checksum : bool { none, added };

// Returns one zstd frame, which records the original size.
std::string compress(std::string_view bytes, Checksum checksum);
// Throws Malformed.
std::string decompress(std::string_view frame, std::size_t max_bytes);

// Returns a skippable frame that holds these bytes. After an ordinary frame, decompress() ignores
// it.
std::string skippable_frame(std::string_view bytes);
// Returns what the skippable frame after the first frame holds, or nothing. Throws Malformed.
std::string_view skipped_bytes(std::string_view frames);

}  // namespace lamella::store
