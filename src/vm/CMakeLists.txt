lamella_library(vm
  SOURCES accelerator.cpp boot_failure.cpp channel.cpp host_checks.cpp initramfs.cpp kernel.cpp
          kernel_package.cpp machine.cpp qemu.cpp run.cpp session.cpp streams.cpp terminal.cpp
  PUBLIC lamella_os)

# The guest's first process. It is static, so that it needs nothing from the guest's root.
add_executable(lamella-init
  channel.cpp streams.cpp init/account.cpp
  init/child.cpp init/devices.cpp init/main.cpp init/root.cpp)
target_include_directories(lamella-init PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_options(lamella-init PRIVATE -static -s -Wl,--gc-sections)
set_target_properties(lamella-init PROPERTIES LAMELLA_NO_SANITIZE ON)
add_dependencies(lamella_vm lamella-init)
