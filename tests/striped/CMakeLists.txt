# The library does not export the channel's insides.
tensorway_add_test(striped_test cores_test.cc striped_test.cc ${PROJECT_SOURCE_DIR}/channels/src/striped/cores.cc
                   ${PROJECT_SOURCE_DIR}/channels/src/striped/io_thread.cc)
target_include_directories(striped_test PRIVATE ${PROJECT_SOURCE_DIR}/channels/src)
target_link_libraries(striped_test PRIVATE tensorway_pipe_fixtures)
