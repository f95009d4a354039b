lamella_test(vhost_user
  SOURCES bad_input_test.cpp deaths_test.cpp front_ends_test.cpp fuzz_test.cpp lifecycle_test.cpp
          replay.cpp requests_test.cpp rig.cpp
  LINK lamella_vhost_user lamella_restart_rig spdlog::spdlog)
target_compile_definitions(vhost_user_test PRIVATE
  LAMELLA_RECORDINGS="${CMAKE_CURRENT_SOURCE_DIR}/recordings")
