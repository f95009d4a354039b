#pragma once

namespace lamella::image::files {

// From here on the process can use the descriptors that it has, a bounded amount of memory and the
// clock. It can name no path, make no socket, and reach no other process. Throws Error.
void confine();

}  // namespace lamella::image::files
