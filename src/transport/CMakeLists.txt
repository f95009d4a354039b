lamella_library(transport
  SOURCES doorway.cpp state_file.cpp stream_position.cpp takeover.cpp vault.cpp
  PUBLIC lamella_os
  PRIVATE spdlog::spdlog)
add_subdirectory(fuse)
add_subdirectory(nbd)
add_subdirectory(vhost_user)
