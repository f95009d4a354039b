add_subdirectory(backends)
