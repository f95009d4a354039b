# A command needs no more of this folder than to find the root.
lamella_library(root SOURCES root.cpp PUBLIC lamella_os)

lamella_library(host
  SOURCES chore.cpp lazy_layer.cpp merging.cpp
          attachments.cpp directory_mount.cpp disks.cpp file_mount.cpp file_systems.cpp files.cpp
          flattener.cpp formats.cpp host.cpp importer.cpp layer_files.cpp mounts.cpp naming.cpp
          pictures.cpp queries.cpp snapshots.cpp supervisor.cpp transfer.cpp workers.cpp
          checkpoints.cpp guest_files.cpp guests.cpp memory_layer.cpp restores.cpp
  PUBLIC lamella_vm
  PUBLIC lamella_block lamella_catalog lamella_files lamella_growth lamella_image lamella_worker
         lamella_root
  PRIVATE lamella_nbd spdlog::spdlog)
