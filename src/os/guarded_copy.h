#pragma once
#include <cstddef>

namespace lamella::os {

// Whether files may be mapped for guarded copies. They may, unless the process is another's.
void allow_guarded_copy(bool allowed) noexcept;
bool guarded_copy_is_allowed() noexcept;

// Installs the SIGBUS handler, once. Faults outside a guarded copy go to the previous handler.
void prepare_guarded_copy();

// memcpy that returns false, having copied any part, if either side raises SIGBUS.
[[nodiscard]] bool guarded_copy(void* to, const void* from, std::size_t bytes) noexcept;

// The same for any work on a mapping. It may be left at any point, so it must own nothing.
[[nodiscard]] bool guarded_call(void (*work)(void*), void* argument) noexcept;

template <typename Work>
[[nodiscard]] bool guarded_call(Work work) noexcept {
  return guarded_call([](void* erased) { (*static_cast<Work*>(erased))(); }, &work);
}

}  // namespace lamella::os
