#pragma once
#include <string>

namespace lamella::vm::init {

// Reads CopyRecords from standard input, and puts their tree at or under `path`, as cp does. A file
// gets its name only when it is whole. `owner` is USER[:GROUP], or empty for root. For a process of
// its own. Throws std::runtime_error.
void receive_tree(const std::string& path, const std::string& owner);

}  // namespace lamella::vm::init
