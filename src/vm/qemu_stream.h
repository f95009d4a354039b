// QEMU's migration stream, taken apart into pages and put together again.
//
// The stream is a header, a section that lists the RAM blocks, sections of pages, and then the
// devices. The memory of a checkpoint is those blocks end to end, and its state is the stream
// without the sections of pages. Both directions treat their input as hostile, and throw Error.
#pragma once
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "vm/capture.h"

namespace lamella::vm {

// Like read(2), without failures: 0 is the end.
using ReadSome = std::function<std::size_t(std::span<char>)>;
// Returns the state.
std::string split_qemu_stream(const ReadSome& read, MemorySink& memory);

struct SavedMemory {
  std::uint64_t bytes = 0;
  std::function<void(std::uint64_t at, std::span<std::byte> out)> read;
};

// With `into_fresh_memory`, zeros of the block "ram" are left out, so QEMU never touches them.
void join_qemu_stream(std::string_view state, const SavedMemory& memory, bool into_fresh_memory,
                      const std::function<void(std::string_view)>& write);

}  // namespace lamella::vm
