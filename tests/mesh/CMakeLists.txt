# These parts need no torch, so they are also tested under the sanitizers.
set(mesh ${PROJECT_SOURCE_DIR}/mesh)
tensorway_add_test(mesh_test history_test.cc nd_slice_test.cc router_test.cc
  ${mesh}/src/batch.cc ${mesh}/src/batch_queue.cc ${mesh}/src/history.cc ${mesh}/src/nd_slice.cc
  ${mesh}/src/router.cc)
target_include_directories(mesh_test PRIVATE ${mesh}/include ${mesh}/src)
