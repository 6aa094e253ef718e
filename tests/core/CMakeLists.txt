tensorway_add_test(wire_test metrics_test.cc storage_hold_test.cc transfer_table_test.cc url_test.cc wire_test.cc)
target_link_libraries(wire_test PRIVATE OpenSSL::Crypto)

# The library does not export the policy, so the test compiles it too.
add_library(wake_policy STATIC ${PROJECT_SOURCE_DIR}/core/src/engine/wake_policy.cc)
set_target_properties(wake_policy PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(wake_policy PUBLIC ${PROJECT_SOURCE_DIR}/core/src)
target_link_libraries(wake_policy PUBLIC tensorway::tensorway)
tensorway_add_test(wake_policy_test wake_policy_test.cc)
target_link_libraries(wake_policy_test PRIVATE wake_policy)
