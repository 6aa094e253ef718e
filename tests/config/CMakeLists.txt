find_package(nlohmann_json REQUIRED)

tensorway_add_test(config_test config_test.cc plugins_test.cc stored_test.cc user_key_test.cc)
target_link_libraries(config_test PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(config_test PRIVATE MANUAL="${PROJECT_SOURCE_DIR}/docs/configuration.md"
  SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}"
  TEST_PLUGINS="$<TARGET_FILE_DIR:test_plugin_chunked>" NO_PLUGIN="$<TARGET_FILE:tensorway>")
add_dependencies(config_test test_plugins)
