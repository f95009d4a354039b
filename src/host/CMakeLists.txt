lamella_library(host
  SOURCES attachments.cpp disks.cpp host.cpp layer_files.cpp naming.cpp queries.cpp root.cpp
          snapshots.cpp supervisor.cpp transfer.cpp workers.cpp
          flattener.cpp importer.cpp
  PUBLIC lamella_block lamella_catalog lamella_image lamella_worker
  PRIVATE spdlog::spdlog)
target_sources(lamella_host PRIVATE directory_mount.cpp file_mount.cpp file_systems.cpp mounts.cpp)
target_link_libraries(lamella_host PUBLIC lamella_growth)

# Looking into refs.
target_sources(lamella_host PRIVATE files.cpp formats.cpp pictures.cpp)
target_link_libraries(lamella_host PUBLIC lamella_files PRIVATE lamella_nbd)
