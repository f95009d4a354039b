lamella_test(store
  SOURCES fleet.cpp fleet_test.cpp formats_test.cpp lazy_layer_test.cpp shared_store.cpp
  LINK lamella_host spdlog::spdlog)
