// Still pictures of what refs hold now, as open files.
#pragma once
#include "host/host.h"
#include "image/files/pictures.h"

namespace lamella::host {

image::files::Pictures open_picture_of(Host& host, const std::string& ref);
// For a caller that holds the lock on `ref`, under which it took the picture.
image::files::Pictures open_picture_of(Host& host, const std::string& ref,
                                       const catalog::Snapshot& picture);

// Two that share all the layers they can.
image::files::Pictures open_pictures_to_compare(Host& host, const std::string& before,
                                                const std::string& after);

}  // namespace lamella::host
