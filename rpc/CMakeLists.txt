file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
tensorway_add_layer(tensorway_rpc ${sources})
target_link_libraries(tensorway_rpc PUBLIC tensorway_core PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
