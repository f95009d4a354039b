find_package(SQLite3 REQUIRED)

lamella_library(catalog
  SOURCES catalog.cpp database.cpp names.cpp
  PUBLIC lamella_os
  PRIVATE SQLite::SQLite3)
