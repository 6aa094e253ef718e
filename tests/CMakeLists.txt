find_package(GTest REQUIRED)
include(GoogleTest)

# tensorway_add_test(NAME SOURCE...): a GoogleTest program whose cases CTest runs one by one.
function(tensorway_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE tensorway::tensorway GTest::gmock GTest::gtest_main)
  add_dependencies(${name} tensorway_plugins)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
