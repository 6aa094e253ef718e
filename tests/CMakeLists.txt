find_package(GTest REQUIRED)
include(GoogleTest)

set(TENSORWAY_STANDIN_DIR ${PROJECT_BINARY_DIR}/standin)

# tensorway_add_test(NAME SOURCE... [PROPERTIES KEY VALUE...]): a GoogleTest program whose cases CTest runs one
# by one.
function(tensorway_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" PROPERTIES)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE tensorway::tensorway GTest::gmock GTest::gtest_main)
  add_dependencies(${name} tensorway_plugins)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # Reading GoogleTest's headers, and optimising its macros, takes longer than running the tests.
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120 ${arg_PROPERTIES})
endfunction()

# The same, but under CTest the program and its children get the stand-ins for the CUDA driver and NCCL. Run by
# hand, it gets the machine's own. Its cases must skip where there is neither; see standin/README.md.
function(tensorway_add_device_test name)
  tensorway_add_test(${name} ${ARGN}
    PROPERTIES ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${TENSORWAY_STANDIN_DIR})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/standin/include)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(${name} standin)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
