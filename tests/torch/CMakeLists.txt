if(NOT TENSORWAY_BUILD_TORCH)
  return()
endif()

tensorway_add_test(torch_test
  agent_test.cc operators_test.cc profiling_test.cc serialize_test.cc tensors_test.cc worker_test.cc
  ../fuzz/seeded_test.cc ../fuzz/torch.cc)
target_link_libraries(torch_test PRIVATE tensorway::torch)
target_compile_definitions(torch_test PRIVATE AT_PER_OPERATOR_HEADERS SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(torch_test PRIVATE ${PROJECT_SOURCE_DIR}/rpc/torch/src)
