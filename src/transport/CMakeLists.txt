lamella_library(transport SOURCES state_file.cpp PUBLIC lamella_os PRIVATE spdlog::spdlog)
add_subdirectory(fuse)
add_subdirectory(nbd)
add_subdirectory(vhost_user)
