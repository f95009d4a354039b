lamella_library(vhost_client SOURCES vhost_client.cpp vhost_queue.cpp PUBLIC lamella_os)
target_include_directories(lamella_vhost_client PUBLIC ${PROJECT_SOURCE_DIR}/tests)

pkg_check_modules(LIBNBD REQUIRED IMPORTED_TARGET libnbd)
lamella_library(restart_rig
  SOURCES load_targets.cpp mortal_server.cpp verifying_load.cpp
  PUBLIC lamella_vhost_client
  PRIVATE PkgConfig::LIBNBD Threads::Threads)
add_executable(lamella-verifying-load verifying_load_main.cpp)
target_link_libraries(lamella-verifying-load PRIVATE lamella_restart_rig)
