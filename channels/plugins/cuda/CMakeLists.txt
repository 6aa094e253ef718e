if(TARGET tensorway::libcuda)
  tensorway_add_plugin(cuda block_cache.cc driver.cc)
  target_link_libraries(tensorway_plugin_cuda PRIVATE tensorway::libcuda)
endif()
