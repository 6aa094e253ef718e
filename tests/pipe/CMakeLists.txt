add_library(tensorway_pipe_fixtures STATIC fixtures.cc sockets.cc)
target_link_libraries(tensorway_pipe_fixtures PUBLIC tensorway_test_peers GTest::gmock)

tensorway_add_test(pipe_test
  callback_test.cc connect_test.cc early_test.cc failure_test.cc future_test.cc limits_test.cc message_test.cc
  reentrancy_test.cc resource_test.cc route_test.cc)
target_link_libraries(pipe_test PRIVATE tensorway_pipe_fixtures)

# A program of its own, because it replaces operator new.
tensorway_add_test(pipe_hot_path_test hot_path_test.cc)
target_link_libraries(pipe_hot_path_test PRIVATE tensorway_pipe_fixtures)
