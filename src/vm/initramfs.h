#pragma once
#include <string>
#include <string_view>

#include "vm/kernel.h"

namespace lamella::vm {

// An uncompressed cpio archive of the init program and the modules that it may load. Throws Error.
std::string make_initramfs(std::string_view init, const Kernel& kernel);

}  // namespace lamella::vm
