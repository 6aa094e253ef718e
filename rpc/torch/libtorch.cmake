# Defines tensorway::libtorch from `tensorway_torch_dir`. Torch's own CMake package is not used, because that of a
# CUDA build demands the CUDA toolkit even from a program that needs only the CPU library.

if(TARGET tensorway::libtorch)
  return()
endif()

# libtorch_cpu exports a libuv of its own, and the loader takes a symbol from the first library that has it.
# Naming ours first keeps libtensorway on the libuv whose headers it was compiled with.
find_library(TENSORWAY_LIBUV uv REQUIRED)

add_library(tensorway::libtorch INTERFACE IMPORTED GLOBAL)
set_target_properties(tensorway::libtorch PROPERTIES TORCH_DIR "${tensorway_torch_dir}")
target_include_directories(tensorway::libtorch INTERFACE
  "${tensorway_torch_dir}/include" "${tensorway_torch_dir}/include/torch/csrc/api/include")
target_link_options(tensorway::libtorch INTERFACE
  "LINKER:--push-state,--no-as-needed,${TENSORWAY_LIBUV},--pop-state")
target_link_libraries(tensorway::libtorch INTERFACE
  "${tensorway_torch_dir}/lib/libtorch_cpu.so" "${tensorway_torch_dir}/lib/libc10.so"
  "${tensorway_torch_dir}/lib/libshm.so")
