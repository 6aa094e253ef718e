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

set(TENSORWAY_OTHER_PYTHONS "" CACHE STRING "Further interpreters that get the extensions without torch")

# add_extension(TARGET PYTHON NAME FOLDER SOURCE...): the module NAME for the interpreter PYTHON, in FOLDER of the
# package, which is "." for its top. It must call `import_interpreter()` of src/interpreter.h first, unless it is
# `_core`.
function(add_extension target python name folder)
  # FindPython can find only one interpreter.
  execute_process(
    COMMAND ${python} -c "import sysconfig as s; print(s.get_path('include'), s.get_config_var('EXT_SUFFIX'), sep=';')"
    OUTPUT_VARIABLE settings OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT settings headers suffix)
  add_library(${target} MODULE ${ARGN})
  target_include_directories(${target} SYSTEM PRIVATE ${headers})
  file(RELATIVE_PATH libraries ${package}/${folder} ${package}/lib)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} PREFIX "" SUFFIX ${suffix}
    LIBRARY_OUTPUT_DIRECTORY ${package}/${folder}
    CXX_VISIBILITY_PRESET hidden
    INSTALL_RPATH "$ORIGIN/${libraries}")
  if(SKBUILD)
    install(TARGETS ${target} LIBRARY DESTINATION tensorway/${folder})
  endif()
  add_dependencies(tensorway_extensions ${target})
endfunction()
add_custom_target(tensorway_extensions)

# Extensions without torch take their headers from the Python packages of pybind11 and of DLPack's makers, or else
# from the system.
tensorway_find_python_package(pybind11_dir pybind11)
tensorway_find_python_package(tvm_ffi_dir tvm_ffi)
find_path(TENSORWAY_PYBIND11_INCLUDE pybind11/pybind11.h HINTS ${pybind11_dir}/include NO_CACHE)
find_path(TENSORWAY_DLPACK_INCLUDE dlpack/dlpack.h HINTS ${tvm_ffi_dir}/include NO_CACHE)
if(NOT TENSORWAY_PYBIND11_INCLUDE OR NOT TENSORWAY_DLPACK_INCLUDE)
  message(FATAL_ERROR "The Python package needs the headers of pybind11 3 and DLPack 1. Get them with: "
                      "${Python_EXECUTABLE} -m pip install pybind11 apache-tvm-ffi")
endif()

# The extensions that need no torch, as the targets PREFIX_core and PREFIX_weights.
function(add_torchless_extensions prefix python)
  add_extension(${prefix}_core ${python} _core .
    src/interpreter_state.cc
    src/pipes/memory.cc src/pipes/module.cc src/pipes/streams.cc src/pipes/torch_storage.cc)
  target_compile_definitions(${prefix}_core PRIVATE TENSORWAY_VERSION="${PROJECT_VERSION}")

  add_extension(${prefix}_weights ${python} _native weights src/weights.cc)
  target_link_libraries(${prefix}_weights PRIVATE tensorway_weights)

  foreach(target ${prefix}_core ${prefix}_weights)
    target_include_directories(${target} SYSTEM PRIVATE ${TENSORWAY_PYBIND11_INCLUDE} ${TENSORWAY_DLPACK_INCLUDE})
    target_link_libraries(${target} PRIVATE tensorway::tensorway)
  endforeach()
endfunction()

add_torchless_extensions(tensorway_python ${Python_EXECUTABLE})
foreach(python IN LISTS TENSORWAY_OTHER_PYTHONS)
  string(MD5 id ${python})
  add_torchless_extensions(tensorway_python_${id} ${python})
endforeach()

if(NOT TENSORWAY_BUILD_TORCH)
  tensorway_leave_out("tensorway.rpc and tensorway.mesh" "TENSORWAY_BUILD_TORCH is off")
  return()
endif()

# pybind11 comes from torch's include folder: with any other version the module would not see torch's types. The
# package imports torch first, so its libraries are loaded already, wherever they are.
get_target_property(torch_dir tensorway::libtorch TORCH_DIR)
add_extension(tensorway_python ${Python_EXECUTABLE} _native rpc
  src/autograd.cc src/backend.cc src/calls.cc src/future.cc src/module.cc src/operators.cc
  src/pickling.cc src/profiling.cc src/rref.cc src/serving.cc src/cycle_tracer.cc src/values.cc src/worker.cc
  src/host_buffers.cc src/main_module.cc src/resumable.cc src/stream.cc
  src/mesh.cc src/mesh_controller.cc src/mesh_fast_path.cc)
# Two units, since this is the last and slowest target of the build.
set_target_properties(tensorway_python PROPERTIES UNITY_BUILD_BATCH_SIZE 11)
target_link_libraries(tensorway_python PRIVATE tensorway_mesh ${torch_dir}/lib/libtorch_python.so)
target_compile_definitions(tensorway_python PRIVATE AT_PER_OPERATOR_HEADERS)
add_dependencies(tensorway_python tensorway_python_core)

# For the package to check before it loads the extension.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_dir}/version.py)
file(STRINGS ${torch_dir}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
file(WRITE ${package}/rpc/torch_version.txt "${torch_version}")

if(SKBUILD)
  install(FILES ${package}/rpc/torch_version.txt DESTINATION tensorway/rpc)
endif()
