file(STRINGS ${PROJECT_SOURCE_DIR}/include/lamella/lamella.h lines REGEX "define LAMELLA_API_M")
string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
list(GET numbers 0 major)
list(GET numbers 1 minor)
file(RELATIVE_PATH to_programs ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_library(liblamella SHARED c_api.cpp daemon_link.cpp embedded_disk.cpp parked_child.cpp
                              regions.cpp request_gate.cpp)
target_include_directories(liblamella PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(liblamella PRIVATE LAMELLA_VERSION="${PROJECT_VERSION}"
                                              LAMELLA_LIBDIR_TO_BINDIR="${to_programs}")
target_link_libraries(liblamella PRIVATE lamella_client lamella_serving ${CMAKE_DL_LIBS})
# "now", because the parked child must not enter the dynamic linker. "nodelete", because a SIGBUS
# handler may point into the library.
target_link_options(liblamella PRIVATE LINKER:--version-script=${exports},-z,defs,-z,now,-z,nodelete)
set_target_properties(liblamella PROPERTIES
  OUTPUT_NAME lamella EXPORT_NAME lamella VERSION ${major}.${minor} SOVERSION ${major}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} LINK_DEPENDS ${exports})
