lamella_library(vhost_user
  SOURCES block_config.cpp block_request.cpp chain.cpp channel.cpp client_log.cpp guest_memory.cpp
          inflight.cpp queue.cpp server.cpp session.cpp session_messages.cpp split_ring.cpp
  PUBLIC lamella_transport
  PRIVATE spdlog::spdlog)
