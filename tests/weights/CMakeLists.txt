tensorway_add_test(weights_test bytes_test.cc planner_test.cc relay_tree_test.cc snapshot_store_test.cc
  threads_test.cc)
target_link_libraries(weights_test PRIVATE tensorway_weights)
