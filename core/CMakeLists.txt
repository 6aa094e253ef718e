find_path(TENSORWAY_UV_INCLUDE uv.h REQUIRED)
find_library(TENSORWAY_LIBUV uv REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto GLOBAL)
find_package(Threads REQUIRED GLOBAL)
find_package(fmt REQUIRED GLOBAL)
find_package(spdlog REQUIRED GLOBAL)
find_package(tomlplusplus REQUIRED GLOBAL)
find_package(nlohmann_json REQUIRED GLOBAL)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
tensorway_add_layer(tensorway_core ${sources})
target_include_directories(tensorway_core SYSTEM PRIVATE ${TENSORWAY_UV_INCLUDE})
target_link_libraries(tensorway_core PRIVATE
  ${TENSORWAY_LIBUV} OpenSSL::Crypto Threads::Threads fmt::fmt spdlog::spdlog tomlplusplus::tomlplusplus
  nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
