// run and doctor.
#include "cli/command_line.h"

namespace lamella::cli {

void add_guest_commands(CommandLine& /*line*/) {}

}  // namespace lamella::cli
