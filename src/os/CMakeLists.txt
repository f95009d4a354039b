lamella_library(os
  SOURCES error.cpp event_loop.cpp files.cpp guarded_copy.cpp mapping.cpp posix_storage.cpp
          process.cpp size_text.cpp socket.cpp thread_pool.cpp
  PUBLIC fmt::fmt Threads::Threads)
target_sources(lamella_os PRIVATE helper_program.cpp mount_table.cpp)
