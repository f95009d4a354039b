#pragma once
#include "host/host.h"
#include "host/remote.h"
#include "os/progress.h"

namespace lamella::host {

// Puts a parcel's snapshot into the store under its name, and takes it out of the outbox.
// ErrorCode::exists if the name stands for something else there. Throws Error.
void publish(Host& host, const catalog::Parcel& parcel, const Progress& progress);

}  // namespace lamella::host
