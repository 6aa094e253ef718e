if(NOT TARGET tensorway_plugin_ucx)
  return()
endif()

tensorway_add_test(ucx_test ucx_test.cc)
target_link_libraries(ucx_test PRIVATE tensorway_test_peers)
target_include_directories(ucx_test PRIVATE ${PROJECT_SOURCE_DIR}/channels/plugins)
