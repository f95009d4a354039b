lamella_test(fuse SOURCES server_test.cpp LINK lamella_fuse)
