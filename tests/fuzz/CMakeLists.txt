if(TENSORWAY_SANITIZE STREQUAL "thread")
  return()
endif()

add_library(fuzz_targets OBJECT agent.cc config.cc fake_driver.cc fake_peer.cc one_sided.cc pipe.cc ring.cc)
# Its names clash with the other targets' in one unit.
target_sources(fuzz_targets PRIVATE weights.cc)
set_source_files_properties(weights.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(fuzz_targets PRIVATE
  ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/transports/src ${PROJECT_SOURCE_DIR}/channels/include)
# The library does not export the backends' insides, so the targets get copies.
target_link_libraries(fuzz_targets
  INTERFACE $<TARGET_OBJECTS:tensorway_transports> $<TARGET_OBJECTS:tensorway_channels>
  PUBLIC tensorway::tensorway tensorway_weights OpenSSL::SSL fmt::fmt)
if(NOT TENSORWAY_SANITIZE MATCHES "fuzzer")
  # Optimising them takes longer than the short runs do.
  target_compile_options(fuzz_targets PRIVATE -O0)
endif()

# A plugin's own sources, with mocks/NAME.cc in place of those that match `replaced`: a vendor's library would
# act on the addresses and handles that a fuzzer makes up.
set(plugins tensorway_plugin_cuda_staged)
function(mock_plugin name replaced)
  set(real tensorway_plugin_${name})
  if(NOT TARGET ${real} OR (TENSORWAY_SANITIZE AND NOT TENSORWAY_SANITIZE MATCHES "fuzzer"))
    return()
  endif()
  get_target_property(folder ${real} SOURCE_DIR)
  get_target_property(kept ${real} SOURCES)
  list(FILTER kept EXCLUDE REGEX "^(${replaced})[.]cc")
  list(TRANSFORM kept PREPEND ${folder}/)
  add_library(fuzz_${name}_kept OBJECT ${kept})
  # clang-tidy sees these as part of the real plugin.
  set_target_properties(fuzz_${name}_kept PROPERTIES EXPORT_COMPILE_COMMANDS OFF CXX_VISIBILITY_PRESET hidden)
  target_compile_options(fuzz_${name}_kept PUBLIC -O0)
  target_include_directories(fuzz_${name}_kept PUBLIC ${PROJECT_SOURCE_DIR}/channels/plugins)
  target_include_directories(fuzz_${name}_kept SYSTEM PUBLIC ${ARGN})
  target_link_libraries(fuzz_${name}_kept PUBLIC tensorway::tensorway)
  add_library(fuzz_${name} MODULE mocks/${name}.cc)
  set_target_properties(fuzz_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_${name}_kept)
  set(plugins ${plugins} fuzz_${name} PARENT_SCOPE)
endfunction()
mock_plugin(cuda_ipc sharing ${TENSORWAY_CUDA_INCLUDE})
mock_plugin(nccl communicator ${TENSORWAY_CUDA_INCLUDE} ${TENSORWAY_NCCL_INCLUDE})
mock_plugin(ucx "library|rdma|worker" $<TARGET_PROPERTY:tensorway_plugin_ucx,INCLUDE_DIRECTORIES>)

list(TRANSFORM plugins REPLACE ".+" "\"$<TARGET_FILE:\\0>\"" OUTPUT_VARIABLE files)
list(JOIN files "," files)
target_compile_definitions(fuzz_targets PRIVATE "FUZZ_PLUGINS=${files}")

# The torch target is compiled with tests/torch, which reads libtorch's headers anyway.
tensorway_add_test(fuzz_test seeded_test.cc)
target_link_libraries(fuzz_test PRIVATE fuzz_targets)
add_dependencies(fuzz_test ${plugins})

# Only the fuzz preset builds this; elsewhere it tells clang-tidy and editors how the file compiles.
add_library(fuzz_entry OBJECT EXCLUDE_FROM_ALL libfuzzer.cc)
target_include_directories(fuzz_entry PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_options(fuzz_entry INTERFACE -fsanitize=fuzzer)
if(NOT TENSORWAY_SANITIZE MATCHES "fuzzer")
  return()
endif()

add_executable(fuzzer)
target_link_libraries(fuzzer PRIVATE fuzz_entry fuzz_targets)
add_dependencies(fuzzer ${plugins})

if(TENSORWAY_BUILD_TORCH)
  add_executable(fuzzer_torch torch.cc)
  target_link_libraries(fuzzer_torch PRIVATE fuzz_entry tensorway::torch)
  target_compile_definitions(fuzzer_torch PRIVATE AT_PER_OPERATOR_HEADERS)
endif()
