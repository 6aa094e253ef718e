# These two need no torch, so they are also tested under the sanitizers.
set(mesh ${PROJECT_SOURCE_DIR}/mesh)
tensorway_add_test(mesh_test history_test.cc nd_slice_test.cc ${mesh}/src/history.cc ${mesh}/src/nd_slice.cc)
target_include_directories(mesh_test PRIVATE ${mesh}/include)
