// The routes that look into a ref. They throw Error.
#pragma once
#include "api/routes.h"

namespace lamella::api {

Json post_diff(const Call& call);
Json post_cat(const Call& call);
Json post_copy_out(const Call& call);
Json post_copy_in(const Call& call);
// An export in any format but raw.
Json export_converted(const Call& call);

}  // namespace lamella::api
