pkg_check_modules(archive REQUIRED IMPORTED_TARGET libarchive)
pkg_check_modules(seccomp REQUIRED IMPORTED_TARGET libseccomp)

lamella_library(file_names SOURCES names.cpp PUBLIC lamella_os)

# The trusted side, and what both sides share. It parses no file system.
lamella_library(files
  SOURCES extractor.cpp parser_process.cpp pictures.cpp records.cpp source_tree.cpp
  PUBLIC lamella_block lamella_file_names lamella_image)

lamella_library(confinement
  SOURCES parser/confinement.cpp
  PUBLIC lamella_os
  PRIVATE PkgConfig::seccomp)

add_executable(lamella-files
  parser/archive.cpp parser/comparison.cpp parser/editor.cpp parser/file_data.cpp
  parser/file_system.cpp parser/insertion.cpp parser/journal.cpp parser/link.cpp parser/main.cpp
  parser/suspects.cpp parser/view.cpp)
target_link_libraries(lamella-files PRIVATE lamella_confinement lamella_files PkgConfig::archive
                                            PkgConfig::ext2fs)
