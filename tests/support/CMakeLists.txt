lamella_library(vhost_client SOURCES vhost_client.cpp vhost_queue.cpp PUBLIC lamella_os)
target_include_directories(lamella_vhost_client PUBLIC ${PROJECT_SOURCE_DIR}/tests)
