include(${CMAKE_CURRENT_SOURCE_DIR}/libtorch.cmake)

# Apart, and as one unit, because torch's RPC headers declare every operator.
add_library(tensorway_torch_agent OBJECT src/agent.cc src/early_deletes.cc src/torch_state.cc)
set_target_properties(tensorway_torch_agent PROPERTIES UNITY_BUILD ON)
target_include_directories(tensorway_torch_agent PRIVATE include)
target_link_libraries(tensorway_torch_agent PRIVATE tensorway::tensorway tensorway::libtorch)

add_library(tensorway_torch STATIC
  src/binding.cc src/devices.cc src/operators.cc src/strided.cc src/tensors.cc
  $<TARGET_OBJECTS:tensorway_torch_agent>)
add_library(tensorway::torch ALIAS tensorway_torch)
set_target_properties(tensorway_torch PROPERTIES EXPORT_NAME torch)
target_include_directories(tensorway_torch PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tensorway_torch PUBLIC tensorway::tensorway tensorway::libtorch)
# Fails the build if a header that declares every operator creeps in: those triple the compile time.
target_compile_definitions(tensorway_torch PRIVATE TORCH_ASSERT_ONLY_METHOD_OPERATORS AT_PER_OPERATOR_HEADERS)
