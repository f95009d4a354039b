pkg_check_modules(LIBNBD REQUIRED IMPORTED_TARGET libnbd)
lamella_test(nbd SOURCES libnbd_test.cpp raw_test.cpp
             LINK lamella_nbd PkgConfig::LIBNBD Threads::Threads)
