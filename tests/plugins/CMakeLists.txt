# Plugins for the tests of other folders. tests/tools/install_test.cmake builds the example as a user would.
add_custom_target(test_plugins)
function(add_test_plugin name source)
  add_library(test_plugin_${name} MODULE ${source})
  set_target_properties(test_plugin_${name} PROPERTIES
    OUTPUT_NAME ${name} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test_plugins
    CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(test_plugin_${name} PRIVATE tensorway::tensorway)
  add_dependencies(test_plugins test_plugin_${name})
endfunction()

add_test_plugin(chunked ${PROJECT_SOURCE_DIR}/examples/plugin/chunked.cc)
add_test_plugin(faulty faulty.cc)
add_test_plugin(future future.cc)
