lamella_test(catalog SOURCES catalog_test.cpp LINK lamella_catalog)
