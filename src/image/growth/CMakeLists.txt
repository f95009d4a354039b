lamella_library(growth
  SOURCES file_trap.cpp grow.cpp scratch_copy.cpp superblock.cpp
  PUBLIC lamella_block
  PRIVATE PkgConfig::ext2fs)
