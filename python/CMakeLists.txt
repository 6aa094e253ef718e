# The package is assembled in the build tree, so that PYTHONPATH=<build>/python is enough to use it.
set(package ${PROJECT_BINARY_DIR}/python/tensorway)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tensorway
     tensorway/*.py tensorway/*.pyi tensorway/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tensorway/${source} ${package}/${source} SYMBOLIC)
endforeach()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
get_target_property(torch_dir tensorway::libtorch TORCH_DIR)

# pybind11 comes from torch's include folder: with any other version the module would not see torch's types.
Python_add_library(tensorway_python MODULE WITH_SOABI
  src/autograd.cc src/backend.cc src/calls.cc src/future.cc src/interpreter.cc src/module.cc src/operators.cc
  src/pickling.cc src/profiling.cc src/rref.cc src/serving.cc src/tracer.cc src/values.cc src/worker.cc
  src/host_buffers.cc src/main_module.cc
  src/mesh.cc src/mesh_controller.cc src/mesh_fast_path.cc)
# Two units, since this is the last and slowest target of the build.
set_target_properties(tensorway_python PROPERTIES UNITY_BUILD_BATCH_SIZE 10)
target_link_libraries(tensorway_python PRIVATE tensorway_mesh ${torch_dir}/lib/libtorch_python.so)
target_compile_definitions(tensorway_python PRIVATE AT_PER_OPERATOR_HEADERS)
set_target_properties(tensorway_python PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY ${package}/rpc
  CXX_VISIBILITY_PRESET hidden
  # The package imports torch first, so its libraries are loaded already, wherever they are.
  INSTALL_RPATH "$ORIGIN/../lib")

# Of torch it uses only the headers of pybind11 and DLPack, so it loads without torch.
Python_add_library(tensorway_python_core MODULE WITH_SOABI
  src/interpreter.cc src/pipes/memory.cc src/pipes/module.cc src/pipes/streams.cc src/pipes/torch_storage.cc)
target_include_directories(tensorway_python_core SYSTEM PRIVATE ${torch_dir}/include)
target_compile_definitions(tensorway_python_core PRIVATE TENSORWAY_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorway_python_core PRIVATE tensorway::tensorway)
set_target_properties(tensorway_python_core PROPERTIES
  OUTPUT_NAME _core
  LIBRARY_OUTPUT_DIRECTORY ${package}
  CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH "$ORIGIN/lib")
add_dependencies(tensorway_python tensorway_python_core)

# For the package to check before it loads the extension.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_dir}/version.py)
file(STRINGS ${torch_dir}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
file(WRITE ${package}/rpc/torch_version.txt "${torch_version}")

if(SKBUILD)
  install(FILES ${package}/rpc/torch_version.txt DESTINATION tensorway/rpc)
  install(TARGETS tensorway_python_core LIBRARY DESTINATION tensorway)
  install(TARGETS tensorway_python LIBRARY DESTINATION tensorway/rpc)
endif()
