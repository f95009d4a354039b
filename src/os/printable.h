#pragma once
#include <string>
#include <string_view>

namespace lamella {

bool is_utf8(std::string_view bytes);

// Text that can neither break a line nor drive a terminal: bytes that are not UTF-8, control
// characters and characters that reorder text become \xNN.
std::string printable(std::string_view bytes);

}  // namespace lamella
