# The OpenAPI file is installed, and also built into the daemon, which serves it.
set(openapi_file ${PROJECT_SOURCE_DIR}/src/api/openapi.yaml)
install(FILES ${openapi_file} DESTINATION ${CMAKE_INSTALL_DATADIR}/lamella)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${openapi_file})
file(READ ${openapi_file} openapi_text)
file(CONFIGURE OUTPUT generated/api/openapi_text.inc CONTENT "R\"yaml(@openapi_text@)yaml\"\n" @ONLY)
target_include_directories(lamella-daemon PRIVATE ${PROJECT_BINARY_DIR}/generated)
