if(NOT TARGET tensorway::cuda_headers)
  return()
endif()

tensorway_add_device_test(device_test
  agent_test.cc channel_test.cc gpus.cc ipc_test.cc standin_test.cc suite_test.cc)
target_link_libraries(device_test PRIVATE tensorway_pipe_fixtures tensorway::cuda_headers)
