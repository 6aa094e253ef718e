if(NOT TARGET tensorway::cuda_headers)
  return()
endif()

tensorway_add_device_test(device_test
  agent_test.cc cache_test.cc channel_test.cc gpus.cc ipc_test.cc standin_test.cc suite_test.cc)
target_link_libraries(device_test PRIVATE tensorway_pipe_fixtures tensorway::cuda_headers)

# The same under other settings of the stand-in. They leave out its own tests, and those cases of the conformance
# suite that differ only in sizes and counts. The sanitizers would learn nothing new from them.
function(repeat_with name variable)
  gtest_discover_tests(device_test DISCOVERY_MODE PRE_TEST TEST_PREFIX ${name}/ TEST_FILTER ${ARGN}
    PROPERTIES TIMEOUT 120 ENVIRONMENT ${variable}
               ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${TENSORWAY_STANDIN_DIR})
endfunction()

if(NOT TENSORWAY_SANITIZE)
  set(streams "DeviceAgent*:*Passes/*_stream:*Passes/*_get_and_put")
  set(all "${streams}:Ipc*:Routing*:*EveryChannel*:*Passes/*_both_directions:*Passes/*_in_flight")
  repeat_with(OneGpu STANDIN_DEVICES=1 ${all})
  repeat_with(OneQueue CUDA_DEVICE_MAX_CONNECTIONS=1 ${all})
  repeat_with(SerialHostFunctions STANDIN_SERIAL_HOST_FUNCTIONS=1 "${streams}:*BlockedStream*")
  repeat_with(ExclusiveFrees STANDIN_EXCLUSIVE_FREES=1 "${streams}:Ipc*")
endif()
