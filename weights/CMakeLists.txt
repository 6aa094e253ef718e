# Only the Python package, the tests and the simulation use it, so it is not installed.
add_library(tensorway_weights STATIC
  src/checksum.cc src/copy.cc src/delta.cc src/element_type.cc src/overlap.cc src/parallel.cc
  src/array.cc src/catalog.cc src/chunk.cc src/planner.cc src/relay_tree.cc src/shared_memory.cc
  src/connection.cc src/directory.cc src/directory_client.cc src/publisher.cc src/server.cc src/snapshot_server.cc
  src/chunk_store.cc src/rank_fetcher.cc src/snapshot_store.cc src/subscriber.cc)
target_include_directories(tensorway_weights PUBLIC include)
target_link_libraries(tensorway_weights PUBLIC tensorway::tensorway)
# Without the option, the compiler does not vectorise the casts.
target_compile_options(tensorway_weights PRIVATE -fno-trapping-math)
set_target_properties(tensorway_weights PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD_BATCH_SIZE 6)

add_executable(weights_simulation EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/benchmarks/weights_simulation.cc)
target_link_libraries(weights_simulation PRIVATE tensorway_weights)
