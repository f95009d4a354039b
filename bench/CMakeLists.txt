add_executable(lamella-load load/main.cpp load/load.cpp load/settings.cpp)
target_link_libraries(lamella-load PRIVATE lamella_vhost_client Threads::Threads)

add_executable(lamella-ceiling ceiling/main.cpp)
target_link_libraries(lamella-ceiling PRIVATE lamella_vhost_user)

add_executable(lamella-pause pause/main.cpp)
target_link_libraries(lamella-pause PRIVATE liblamella)
