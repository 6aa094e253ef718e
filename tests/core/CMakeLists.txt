tensorway_add_test(wire_test metrics_test.cc storage_hold_test.cc wire_test.cc)
target_link_libraries(wire_test PRIVATE OpenSSL::Crypto)
