tensorway_add_test(tls_test certificates.cc default_test.cc flood_test.cc relay.cc traffic_test.cc trust_test.cc)
target_link_libraries(tls_test PRIVATE tensorway_pipe_fixtures OpenSSL::SSL)
