find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(tensorway_command src/bench.cc src/doctor.cc src/echo.cc src/main.cc src/own_peer.cc
  src/workspace.cc)
set_target_properties(tensorway_command PROPERTIES OUTPUT_NAME tensorway)
target_compile_definitions(tensorway_command PRIVATE TENSORWAY_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorway_command
  PRIVATE tensorway::tensorway CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)

add_subdirectory(conformance)
