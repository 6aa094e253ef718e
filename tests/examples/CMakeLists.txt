function(tensorway_add_example name expected_output)
  add_executable(example_${name} ${PROJECT_SOURCE_DIR}/examples/${name}.cc)
  target_link_libraries(example_${name} PRIVATE tensorway::tensorway)
  add_test(NAME Example.${name} COMMAND example_${name})
  set_tests_properties(Example.${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "^${expected_output}\n$" TIMEOUT 60)
endfunction()

tensorway_add_example(pipe "4194304 bytes arrived intact")
tensorway_add_example(agent "hello, client")
