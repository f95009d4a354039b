lamella_library(host
  SOURCES attachments.cpp disks.cpp host.cpp layer_files.cpp naming.cpp queries.cpp root.cpp
          snapshots.cpp supervisor.cpp transfer.cpp workers.cpp
          flattener.cpp
  PUBLIC lamella_block lamella_catalog lamella_image lamella_worker
  PRIVATE spdlog::spdlog)
