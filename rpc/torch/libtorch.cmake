# Defines tensorway::libtorch. Torch's own CMake package is not used, because that of a CUDA build demands the
# CUDA toolkit even from a program that needs only the CPU library.

if(TARGET tensorway::libtorch)
  return()
endif()

set(TENSORWAY_TORCH_DIR "" CACHE PATH "Folder with torch's include/ and lib/; by default that of Python's torch")
set(tensorway_torch_dir "${TENSORWAY_TORCH_DIR}")
if(NOT tensorway_torch_dir)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE tensorway_torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${tensorway_torch_dir}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "Cannot find libtorch. Set Python_EXECUTABLE (now \"${Python_EXECUTABLE}\") to a Python "
                      "that has torch, or TENSORWAY_TORCH_DIR to the folder with torch's include/ and lib/.")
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
  "${tensorway_torch_dir}/lib/libtorch_cpu.so" "${tensorway_torch_dir}/lib/libc10.so")
