if(TARGET tensorway::libcuda)
  tensorway_add_plugin(cuda_ipc cuda_ipc.cc sharing.cc)
  target_link_libraries(tensorway_plugin_cuda_ipc PRIVATE tensorway::libcuda)
endif()
