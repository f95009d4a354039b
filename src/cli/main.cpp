#include "cli/command_line.h"
#include "os/process.h"

int main(int argc, char** argv) {
  using namespace lamella::cli;
  // Linux lets us and our VMMs pass descriptors only while this user's workers keep fewer than
  // that.
  lamella::os::raise_descriptor_limit();
  CommandLine line;
  add_image_commands(line);
  add_disk_commands(line);
  add_attach_commands(line);
  add_mount_commands(line);
  add_guest_commands(line);
  add_checkpoint_commands(line);
  add_file_commands(line);
  add_store_commands(line);
  add_retention_commands(line);
  add_space_commands(line);
  add_limit_commands(line);
  add_listing_commands(line);
  add_label_commands(line);
  add_job_commands(line);
  add_daemon_commands(line);
  add_man_pages(line);
  add_completion(line);
  return line.run(argc, argv);
}
