find_package(Boost 1.74 REQUIRED)

lamella_library(api
  SOURCES client.cpp daemon.cpp drives.cpp fields.cpp file_routes.cpp http.cpp mount_routes.cpp routes.cpp
          server.cpp
  PUBLIC lamella_host nlohmann_json::nlohmann_json
  PRIVATE Boost::headers spdlog::spdlog)
target_compile_definitions(lamella_api PUBLIC LAMELLA_VERSION="${PROJECT_VERSION}")
