// QEMU's side of vm/capture.h.
#pragma once
#include <memory>

#include "vm/capture.h"

namespace lamella::vm {

std::unique_ptr<Capture> begin_qemu_capture(const CaptureOptions& options);
void resume_qemu(const os::Path& control_socket);

}  // namespace lamella::vm
