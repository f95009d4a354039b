// The disk as the guest's root.
//
// The disk is mounted in the initramfs first. Everything else happens in a second mount namespace,
// where the disk becomes "/". Leaving that namespace undoes whatever the command mounted, and init
// needs no file of the disk to finish, however wrecked it is.
#pragma once
#include <string>
#include <vector>

#include "os/fd.h"

namespace lamella::vm::init {

// Calls throw std::runtime_error.
class Root {
 public:
  // Mounts the disk.
  Root();

  // Makes the disk this process's root, with /proc, /sys, /dev and /run.
  void enter();
  // Covers /etc/resolv.conf with a file in memory.
  void name_resolver(const std::string& address);
  void sync();
  // Undoes an fsfreeze, which would keep writers from dying.
  void thaw();
  // Once all other processes are dead: leaves a clean file system on the disk.
  void unmount();

 private:
  bool provide_directory(const std::string& path);
  void remove_placeholders();

  os::Fd first_namespace_;
  os::Fd directory_;
  // Mount points that the disk lacked. They last only for this run.
  std::vector<std::string> placeholders_;
};

}  // namespace lamella::vm::init
