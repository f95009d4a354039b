// The parser's connection to the daemon, on its standard input and output.
#pragma once
#include "image/files/records.h"

namespace lamella::image::files {

void send(const Record& record);
void flush_records();
// Valid until the next call.
Record receive();

// Tells the daemon now and then that the work advances. Call it only from loops that must end, so
// that any other loop is seen as the hang that it is.
void show_life();

}  // namespace lamella::image::files
