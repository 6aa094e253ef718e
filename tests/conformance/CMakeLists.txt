add_executable(test_peer backends.cc peer_main.cc seccomp.cc)
target_link_libraries(test_peer PRIVATE tensorway_conformance)
target_include_directories(test_peer PRIVATE ${PROJECT_SOURCE_DIR}/tests)

# What the tests of pipes need to face a real process.
add_library(tensorway_test_peers STATIC backends.cc peer.cc seccomp.cc)
target_link_libraries(tensorway_test_peers PUBLIC tensorway_conformance GTest::gtest)
target_include_directories(tensorway_test_peers PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(tensorway_test_peers PRIVATE TEST_PEER_PROGRAM="$<TARGET_FILE:test_peer>")
add_dependencies(tensorway_test_peers test_peer)

tensorway_add_test(conformance_test backends_test.cc suite_test.cc)
target_link_libraries(conformance_test PRIVATE tensorway_test_peers)
