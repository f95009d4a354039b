pkg_check_modules(LIBNBD REQUIRED IMPORTED_TARGET libnbd)
lamella_test(nbd SOURCES deaths_test.cpp fuzz_test.cpp libnbd_test.cpp raw_test.cpp
             LINK lamella_nbd lamella_restart_rig PkgConfig::LIBNBD Threads::Threads)
