# A project of its own, which links an installed nybble.
cmake_minimum_required(VERSION 3.22)
project(chat LANGUAGES C)

find_package(nybble 0.1 REQUIRED)
add_executable(chat chat.c)
target_link_libraries(chat PRIVATE nybble::nybble)
