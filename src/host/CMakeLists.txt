lamella_library(host
  SOURCES attachments.cpp directory_mount.cpp disks.cpp file_mount.cpp file_systems.cpp files.cpp
          flattener.cpp formats.cpp host.cpp importer.cpp layer_files.cpp mounts.cpp naming.cpp
          pictures.cpp queries.cpp root.cpp snapshots.cpp supervisor.cpp transfer.cpp workers.cpp
  PUBLIC lamella_block lamella_catalog lamella_files lamella_growth lamella_image lamella_worker
  PRIVATE lamella_nbd spdlog::spdlog)
