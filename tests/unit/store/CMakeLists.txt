lamella_test(store
  SOURCES documents_fuzz_test.cpp fleet.cpp fleet_test.cpp formats_test.cpp lazy_layer_test.cpp
          objects_fuzz_test.cpp owners_test.cpp presence_fuzz_test.cpp shared_store.cpp
          encryption_test.cpp index_test.cpp
  LINK lamella_services spdlog::spdlog)
