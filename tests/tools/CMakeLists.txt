find_package(nlohmann_json REQUIRED)

tensorway_add_test(command_test command_test.cc process.cc)
target_link_libraries(command_test PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(command_test PRIVATE COMMAND="$<TARGET_FILE:tensorway_command>")
add_dependencies(command_test tensorway_command)

# The tests of `tensorway conformance` are in Python, and so see only the release build. This one also takes its
# processes, and the example plugin, through the sanitizers.
add_test(NAME ConformanceCommand.PassesTheExamplePlugin
  COMMAND tensorway_command conformance --transport tcp --channel chunked --max-size 1MiB
          --case route,discard,send_timeout_in_flight,receiver_closes_in_flight)
set_tests_properties(ConformanceCommand.PassesTheExamplePlugin PROPERTIES
  ENVIRONMENT "TENSORWAY_PLUGINS=$<TARGET_FILE:test_plugin_chunked>" TIMEOUT 120)

# A library built with a sanitizer cannot be linked into an ordinary program.
if(NOT TENSORWAY_SANITIZE)
  add_test(NAME InstallTest.PackageServesAUsersProject
    COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/scratch
            -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER} -DWITH_TORCH=${TENSORWAY_BUILD_TORCH}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/install_test.cmake)
  add_test(NAME InstallTest.SourceServesAUsersProject
    COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/outer
            -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/install_test.cmake)
  set_tests_properties(InstallTest.PackageServesAUsersProject InstallTest.SourceServesAUsersProject
    PROPERTIES TIMEOUT 600)

  # Never built: it tells clang-tidy and editors how the user's project compiles.
  add_library(consumer_sources OBJECT EXCLUDE_FROM_ALL consumer/pipes.cc)
  target_link_libraries(consumer_sources PRIVATE tensorway::tensorway)
  set_target_properties(consumer_sources PROPERTIES UNITY_BUILD OFF)
  if(TENSORWAY_BUILD_TORCH)
    target_sources(consumer_sources PRIVATE consumer/tensors.cc)
    target_link_libraries(consumer_sources PRIVATE tensorway::torch)
  endif()
endif()

if(TARGET tensorway::cuda_headers)
  add_dependencies(command_test standin)
  target_compile_definitions(command_test PRIVATE STANDIN_DIR="${TENSORWAY_STANDIN_DIR}")
endif()
