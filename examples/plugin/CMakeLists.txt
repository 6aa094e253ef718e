# A project of its own, which sees only the installed package. docs/plugins.md explains it.
cmake_minimum_required(VERSION 3.25)
project(chunked LANGUAGES CXX)

find_package(tensorway 0.1 REQUIRED)

add_library(chunked MODULE chunked.cc)
target_link_libraries(chunked PRIVATE tensorway::tensorway)
set_target_properties(chunked PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)

configure_file(chunked.toml chunked.toml COPYONLY)
