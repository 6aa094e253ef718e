# Defines tensorway::cuda_headers and tensorway::libcuda, if the CUDA toolkit is at hand. Nothing is compiled
# for a GPU, so CMake's own module, which insists on a working nvcc and runtime, asks for too much.

find_program(TENSORWAY_NVCC nvcc)
set(tensorway_cuda_hints ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH})
if(TENSORWAY_NVCC)
  cmake_path(GET TENSORWAY_NVCC PARENT_PATH nvcc_folder)
  list(APPEND tensorway_cuda_hints ${nvcc_folder}/..)
endif()
find_path(TENSORWAY_CUDA_INCLUDE cuda.h HINTS ${tensorway_cuda_hints} PATHS /usr/local/cuda PATH_SUFFIXES include)
find_library(TENSORWAY_LIBCUDA NAMES cuda libcuda.so.1
  HINTS ${tensorway_cuda_hints} PATHS /usr/local/cuda /usr/local/nvidia ENV LD_LIBRARY_PATH
  PATH_SUFFIXES lib64/stubs lib/stubs lib64 lib)

if(TENSORWAY_CUDA_INCLUDE AND TENSORWAY_LIBCUDA)
  add_library(tensorway::cuda_headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(tensorway::cuda_headers INTERFACE ${TENSORWAY_CUDA_INCLUDE})
  add_library(tensorway::libcuda INTERFACE IMPORTED GLOBAL)
  # As a flag, so that the stub's folder stays out of the run path.
  target_link_options(tensorway::libcuda INTERFACE
    "LINKER:--push-state,--no-as-needed,${TENSORWAY_LIBCUDA},--pop-state")
  target_link_libraries(tensorway::libcuda INTERFACE tensorway::cuda_headers)
else()
  tensorway_leave_out("cuda, cuda_ipc, nccl" "no CUDA toolkit; CUDAToolkit_ROOT can point to one")
endif()
