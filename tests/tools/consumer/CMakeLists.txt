# A user's project. It sees only the installed package.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)
enable_testing()

find_package(tensorway 0.1 REQUIRED)
add_executable(pipes pipes.cc)
target_link_libraries(pipes PRIVATE tensorway::tensorway)
add_test(NAME pipes COMMAND pipes)

# Every installed header must compile with what the package provides.
file(GLOB_RECURSE headers ${CMAKE_PREFIX_PATH}/include/*.h)
list(FILTER headers EXCLUDE REGEX "/include/tensorway/.*torch")
list(TRANSFORM headers REPLACE "(.+)" "#include \"\\1\"")
list(JOIN headers "\n" includes)
file(WRITE ${PROJECT_BINARY_DIR}/headers.cc "${includes}\n")
target_sources(pipes PRIVATE ${PROJECT_BINARY_DIR}/headers.cc)

if(WITH_TORCH)
  find_package(tensorway REQUIRED COMPONENTS torch)
  add_executable(tensors tensors.cc)
  target_link_libraries(tensors PRIVATE tensorway::torch)
  add_test(NAME tensors COMMAND tensors)
elseif(TARGET tensorway::torch)
  message(FATAL_ERROR "tensorway::torch exists although it was not built")
endif()
