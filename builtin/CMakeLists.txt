# The library itself: the layers, and the one function that names every backend.
add_library(tensorway SHARED src/builtin.cc src/on_demand.cc)
add_library(tensorway::tensorway ALIAS tensorway)
target_compile_features(tensorway PUBLIC cxx_std_20)
target_include_directories(tensorway PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/builtin/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/rpc/include>)
target_link_libraries(tensorway PRIVATE tensorway_core tensorway_transports tensorway_channels tensorway_rpc)
# Bound at load time, so that libuv's symbols are settled before libtorch can bring its own copy.
target_link_options(tensorway PRIVATE LINKER:-z,now LINKER:-Bsymbolic-functions)
target_link_options(tensorway PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_property(TARGET tensorway APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
