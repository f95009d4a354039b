// The guest's drivers and devices. Everything here throws std::runtime_error.
#pragma once
#include <string>

#include "os/fd.h"

namespace lamella::vm::init {

inline constexpr const char* kDisk = "/dev/vda";

// Loads the modules that the initramfs lists under this name. None are listed for a built-in one.
void load_driver(const std::string& name);
// Frees the memory that the modules' files take.
void drop_driver_files();

// The port to the host, non-blocking.
os::Fd open_port();
void wait_for_disk();

void start_loopback();
// Gives eth0 the address and route that QEMU's user network expects.
void start_user_network();

}  // namespace lamella::vm::init
