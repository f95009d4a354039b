pkg_check_modules(ext2fs REQUIRED IMPORTED_TARGET ext2fs com_err)

lamella_test(image
  SOURCES directory_import_test.cpp ext4_reader.cpp ext4_writer_test.cpp raw_import_test.cpp rig.cpp
          sources_test.cpp
  LINK lamella_sources PkgConfig::ext2fs)

lamella_test(files SOURCES untrusted_parser_test.cpp LINK lamella_files lamella_parser_confinement)
