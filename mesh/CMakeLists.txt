# Only the Python package uses it, so it is not installed.
add_library(tensorway_mesh STATIC
  src/batch.cc src/batch_message.cc src/batch_queue.cc src/command.cc src/controller.cc src/executor.cc
  src/history.cc src/nd_slice.cc src/random.cc src/relay.cc src/router.cc src/torch_settings.cc
  src/transfers.cc)
target_include_directories(tensorway_mesh PUBLIC include)
target_link_libraries(tensorway_mesh PUBLIC tensorway::torch)
target_compile_definitions(tensorway_mesh PRIVATE TORCH_ASSERT_ONLY_METHOD_OPERATORS AT_PER_OPERATOR_HEADERS)
