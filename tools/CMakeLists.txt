find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(pugixml REQUIRED)

add_executable(tensorway_command
  src/bench.cc src/doctor.cc src/echo.cc src/main.cc src/echo_process.cc src/settings.cc src/mirrored_buffer.cc
  src/status.cc
  src/conformance/command.cc src/conformance/local_end.cc src/conformance/junit.cc src/conformance/matrix.cc
  src/conformance/plan.cc src/conformance/remote.cc src/conformance/repeat.cc src/conformance/report.cc
  src/conformance/runner.cc src/conformance/worker.cc src/conformance/worker_process.cc)
target_include_directories(tensorway_command PRIVATE src)
set_target_properties(tensorway_command PROPERTIES OUTPUT_NAME tensorway)
target_compile_definitions(tensorway_command PRIVATE TENSORWAY_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorway_command
  PRIVATE tensorway_conformance CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json pugixml::pugixml)

add_subdirectory(conformance)
