if(NOT TARGET tensorway::libcuda)
  return()
endif()

set(hints ${NCCL_ROOT} $ENV{NCCL_ROOT} ${TENSORWAY_CUDA_INCLUDE}/..)
find_path(TENSORWAY_NCCL_INCLUDE nccl.h HINTS ${hints} PATH_SUFFIXES include)
# Folder by folder, or the system's libnccl.so would beat the libnccl.so.2 that belongs to the header.
find_library(TENSORWAY_LIBNCCL NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${hints} PATH_SUFFIXES lib lib64)
if(NOT TENSORWAY_NCCL_INCLUDE OR NOT TENSORWAY_LIBNCCL)
  tensorway_leave_out(nccl "no NCCL; NCCL_ROOT can point to one")
  return()
endif()

tensorway_add_plugin(nccl communicator.cc nccl.cc)
target_include_directories(tensorway_plugin_nccl SYSTEM PRIVATE ${TENSORWAY_NCCL_INCLUDE})
target_link_libraries(tensorway_plugin_nccl PRIVATE tensorway::libcuda ${TENSORWAY_LIBNCCL})
# A copy that the process has loaded already, such as torch's, or one in LD_LIBRARY_PATH, still comes first.
set_target_properties(tensorway_plugin_nccl PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(SKBUILD)
  # Where NVIDIA's Python package has it.
  set_property(TARGET tensorway_plugin_nccl APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../../../nvidia/nccl/lib")
endif()
# Some toolchains would write the older kind of path, which comes before that variable.
target_link_options(tensorway_plugin_nccl PRIVATE LINKER:--enable-new-dtags)
