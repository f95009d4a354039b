lamella_test(os SOURCES os_test.cpp LINK lamella_os)
