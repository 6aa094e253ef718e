add_custom_target(standin)
if(NOT TARGET tensorway::cuda_headers)
  return()
endif()

# libNAME.so.VERSION, in a folder that only tests put on the loader's path.
function(add_standin name version)
  set(target standin_${name})
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} SUFFIX .so.${version} LIBRARY_OUTPUT_DIRECTORY ${TENSORWAY_STANDIN_DIR} LINK_DEPENDS ${exports})
  target_include_directories(${target} PUBLIC include PRIVATE .)
  target_link_libraries(${target} PUBLIC tensorway::cuda_headers)
  # Its threads outlive any dlclose.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete,--version-script=${exports})
  add_dependencies(standin ${target})
endfunction()

add_standin(cuda 1
  cuda/contexts.cc cuda/copies.cc cuda/memory.cc cuda/scheduler.cc cuda/segments.cc cuda/streams.cc)

if(TARGET tensorway_plugin_nccl)
  add_standin(nccl 2 nccl/nccl.cc nccl/wires.cc)
  target_include_directories(standin_nccl SYSTEM PRIVATE ${TENSORWAY_NCCL_INCLUDE})
  target_link_libraries(standin_nccl PRIVATE standin_cuda)
  # GCC lets ncclComm have members of file-local types only in the file that it was given.
  set_target_properties(standin_nccl PROPERTIES UNITY_BUILD OFF)
endif()

if(TENSORWAY_BUILD_TORCH)
  add_library(standin_torch MODULE torch/allocator.cc torch/operators.cc torch/streams.cc)
  set_target_properties(standin_torch PROPERTIES
    OUTPUT_NAME torch_device PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${TENSORWAY_STANDIN_DIR})
  target_link_libraries(standin_torch PRIVATE tensorway::libtorch standin_cuda)
  target_compile_definitions(standin_torch PRIVATE AT_PER_OPERATOR_HEADERS)
endif()
