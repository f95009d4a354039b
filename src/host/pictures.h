#pragma once
#include "host/host.h"
#include "image/files/pictures.h"

namespace lamella::host {

// Still pictures of what the refs hold now, in their order.
image::files::Pictures open_pictures(Host& host, const std::vector<std::string>& refs);

// Needs the lock on `ref`, under which the picture was taken.
void add_picture(Host& host, const std::string& ref, const catalog::Snapshot& picture,
                 image::files::Pictures& into);

}  // namespace lamella::host
