tensorway_add_test(failure_test silence_test.cc)
target_link_libraries(failure_test PRIVATE tensorway_pipe_fixtures)

add_executable(chaos_worker chaos_worker.cc)
target_link_libraries(chaos_worker PRIVATE tensorway::tensorway)
target_include_directories(chaos_worker PRIVATE ${PROJECT_SOURCE_DIR}/tests)

find_package(Python 3.10 COMPONENTS Interpreter)
if(Python_Interpreter_FOUND)
  foreach(group fixed open)
    add_test(NAME Chaos.${group} COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/chaos.py
      $<TARGET_FILE:chaos_worker> --group ${group} --seed 1)
    set_tests_properties(Chaos.${group} PROPERTIES TIMEOUT 180)
  endforeach()
  foreach(transport tcp tls)
    add_test(NAME Chaos.striped_${transport} COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/chaos.py
      $<TARGET_FILE:chaos_worker> --stripes ${transport} --seed 2)
    set_tests_properties(Chaos.striped_${transport} PROPERTIES TIMEOUT 180)
  endforeach()
endif()
