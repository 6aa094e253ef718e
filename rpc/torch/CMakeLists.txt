set(TENSORWAY_TORCH_DIR "" CACHE PATH "Folder with torch's include/ and lib/; by default that of Python's torch")
set(tensorway_torch_dir "${TENSORWAY_TORCH_DIR}")
if(NOT tensorway_torch_dir)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  tensorway_find_python_package(tensorway_torch_dir torch)
endif()
if(NOT EXISTS "${tensorway_torch_dir}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "Cannot find libtorch. Set Python_EXECUTABLE (now \"${Python_EXECUTABLE}\") to a Python "
                      "that has torch, or TENSORWAY_TORCH_DIR to the folder with torch's include/ and lib/.")
endif()
include(${CMAKE_CURRENT_SOURCE_DIR}/libtorch.cmake)

# Apart, and as one unit, because the headers of torch's RPC and autograd declare every operator.
file(GLOB heavy_sources CONFIGURE_DEPENDS src/autograd/*.cc src/backend/*.cc)
add_library(tensorway_torch_agent OBJECT ${heavy_sources} src/common/torch_state.cc)
target_include_directories(tensorway_torch_agent PRIVATE include src)
target_link_libraries(tensorway_torch_agent PRIVATE tensorway::tensorway tensorway::libtorch)

file(GLOB sources CONFIGURE_DEPENDS src/*.cc src/codec/*.cc)
add_library(tensorway_torch STATIC ${sources} src/common/devices.cc $<TARGET_OBJECTS:tensorway_torch_agent>)
target_include_directories(tensorway_torch PRIVATE src)
add_library(tensorway::torch ALIAS tensorway_torch)
set_target_properties(tensorway_torch PROPERTIES EXPORT_NAME torch)
target_include_directories(tensorway_torch PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tensorway_torch PUBLIC tensorway::tensorway tensorway::libtorch)
# Fails the build if a header that declares every operator creeps in: those triple the compile time.
target_compile_definitions(tensorway_torch PRIVATE TORCH_ASSERT_ONLY_METHOD_OPERATORS AT_PER_OPERATOR_HEADERS)
