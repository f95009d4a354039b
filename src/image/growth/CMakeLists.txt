lamella_library(growth
  SOURCES cage.cpp file_trap.cpp grow.cpp scratch_copy.cpp superblock.cpp
  PUBLIC lamella_block
  PRIVATE lamella_confinement PkgConfig::ext2fs)
