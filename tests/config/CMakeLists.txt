find_package(nlohmann_json REQUIRED)

tensorway_add_test(config_test config_test.cc)
target_link_libraries(config_test PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(config_test PRIVATE MANUAL="${PROJECT_SOURCE_DIR}/docs/configuration.md")
