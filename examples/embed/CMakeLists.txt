cmake_minimum_required(VERSION 3.16)
project(embed LANGUAGES C)

find_package(Lamella REQUIRED)

add_executable(embed embed.c)
target_link_libraries(embed PRIVATE Lamella::lamella)
