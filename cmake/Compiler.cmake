set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The programs find each other by standing side by side.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Line tables are enough for a stack trace, and full debug information doubles the build time.
if(NOT CMAKE_BUILD_TYPE)
  if(LAMELLA_SANITIZE)
    add_compile_options(-Og -g1)
  else()
    add_compile_options(-O2 -g1)
  endif()
endif()
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    -fstack-protector-strong -fno-semantic-interposition)

# A target that must be linked statically opts out with the property LAMELLA_NO_SANITIZE.
if(LAMELLA_SANITIZE)
  set(sanitized "$<NOT:$<BOOL:$<TARGET_PROPERTY:LAMELLA_NO_SANITIZE>>>")
  add_compile_options("$<${sanitized}:-fsanitize=${LAMELLA_SANITIZERS};-fno-sanitize-recover=all>")
  add_link_options("$<${sanitized}:-fsanitize=${LAMELLA_SANITIZERS}>")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  if(LAMELLA_SANITIZERS STREQUAL "thread" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    add_compile_options(-Wno-tsan)  # It cannot follow fences, which we use between processes.
  endif()
endif()
