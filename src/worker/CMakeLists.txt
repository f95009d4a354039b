# The daemon links the protocol alone, and the worker nothing of the daemon's.
lamella_library(worker SOURCES client.cpp protocol.cpp PUBLIC lamella_os)

add_executable(lamella-worker main.cpp supply_line.cpp worker.cpp)
target_link_libraries(lamella-worker PRIVATE lamella_worker lamella_block lamella_fuse lamella_nbd
                                             lamella_vhost_user spdlog::spdlog)
