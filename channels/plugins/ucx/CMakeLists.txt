# UCX is taken from ucx_ROOT, else from the system, else from its makers' wheel in the build's Python or in the
# environment that ./run makes. The wheel comes last because it has no RDMA. Releases before 1.19 cannot serve
# several GPUs from one process, so the wheel does go before those.
set(wheels)
if(Python_EXECUTABLE)
  tensorway_find_python_package(wheels libucx)
endif()
file(GLOB own_wheel ${PROJECT_SOURCE_DIR}/.venv/lib/python*/site-packages/libucx)
find_package(ucx CONFIG QUIET NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH NO_SYSTEM_ENVIRONMENT_PATH NO_CMAKE_SYSTEM_PATH)
if(NOT ucx_FOUND)
  find_package(ucx 1.19 CONFIG QUIET)
endif()
if(NOT ucx_FOUND)
  find_package(ucx CONFIG QUIET HINTS ${wheels} ${own_wheel})
endif()
if(NOT ucx_FOUND)
  tensorway_leave_out(ucx "no UCX; pip install libucx-cu13, or point ucx_ROOT to one")
  return()
endif()

tensorway_add_plugin(ucx channel.cc library.cc rdma.cc worker.cc worker_poller.cc)
target_link_libraries(tensorway_plugin_ucx PRIVATE ucx::ucp ucx::ucs ucx::uct ${CMAKE_DL_LIBS})

# Once installed, the plugin looks where LD_LIBRARY_PATH says, then here, then in the system's folders.
target_link_options(tensorway_plugin_ucx PRIVATE LINKER:--enable-new-dtags)
get_target_property(libucp ucx::ucp IMPORTED_LOCATION)
cmake_path(GET libucp PARENT_PATH folder)
if(SKBUILD AND folder MATCHES "/libucx/lib$")
  set_property(TARGET tensorway_plugin_ucx APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../../../libucx/lib")
elseif(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
  set_property(TARGET tensorway_plugin_ucx APPEND PROPERTY INSTALL_RPATH ${folder})
endif()
