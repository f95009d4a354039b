lamella_library(nbd
  SOURCES buffer_pool.cpp command.cpp connection.cpp handshake.cpp record_table.cpp server.cpp
          transmission.cpp
  PUBLIC lamella_transport)
