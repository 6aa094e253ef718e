find_package(OpenSSL 3 REQUIRED COMPONENTS SSL GLOBAL)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
tensorway_add_layer(tensorway_transports ${sources})
target_link_libraries(tensorway_transports PUBLIC tensorway_core PRIVATE fmt::fmt OpenSSL::SSL)
