file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
tensorway_add_layer(tensorway_channels ${sources})
target_link_libraries(tensorway_channels PUBLIC tensorway_core)
