# Install rules, and the package that find_package(tensorway) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  # A wheel keeps all of this inside the Python package, and puts only a launcher on PATH.
  set(bin_dir tensorway/bin)
  set(lib_dir tensorway/lib)
  set(include_dir tensorway/include)
  install(FILES tools/scripts/launcher.py DESTINATION tensorway RENAME _launcher.py)
else()
  set(bin_dir ${CMAKE_INSTALL_BINDIR})
  set(lib_dir ${CMAKE_INSTALL_LIBDIR})
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
endif()
set(package_dir ${lib_dir}/cmake/tensorway)

cmake_path(RELATIVE_PATH lib_dir BASE_DIRECTORY ${bin_dir} OUTPUT_VARIABLE bin_to_lib)
set_property(TARGET tensorway_command APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS tensorway_command RUNTIME_DEPENDENCY_SET libraries RUNTIME DESTINATION ${bin_dir})

install(TARGETS tensorway EXPORT tensorway-targets RUNTIME_DEPENDENCY_SET libraries
  LIBRARY DESTINATION ${lib_dir} INCLUDES DESTINATION ${include_dir})
option(TENSORWAY_BUNDLE_LIBRARIES "Copy libraries into a wheel; off if auditwheel is to do that" ON)
if(SKBUILD AND TENSORWAY_BUNDLE_LIBRARIES)
  # A wheel brings the libraries that a plain system lacks; NOTICE names them. OpenSSL stays the system's, so
  # that it gets the system's security updates.
  set_property(TARGET tensorway APPEND PROPERTY INSTALL_RPATH "$ORIGIN")
  install(RUNTIME_DEPENDENCY_SET libraries
    PRE_INCLUDE_REGEXES "^lib(uv|fmt|spdlog|tomlplusplus|pugixml)[.]so" PRE_EXCLUDE_REGEXES ".*"
    LIBRARY DESTINATION ${lib_dir})
endif()
get_property(plugins GLOBAL PROPERTY TENSORWAY_PLUGINS)
install(TARGETS ${plugins} LIBRARY DESTINATION ${lib_dir}/tensorway)
install(DIRECTORY builtin/include/ core/include/ rpc/include/ DESTINATION ${include_dir})
install(EXPORT tensorway-targets NAMESPACE tensorway:: DESTINATION ${package_dir})

if(TENSORWAY_BUILD_TORCH)
  get_target_property(torch_dir tensorway::libtorch TORCH_DIR)
  install(TARGETS tensorway_torch EXPORT tensorway-torch-targets
    ARCHIVE DESTINATION ${lib_dir} LIBRARY DESTINATION ${lib_dir})
  install(DIRECTORY rpc/torch/include/ DESTINATION ${include_dir})
  install(EXPORT tensorway-torch-targets NAMESPACE tensorway:: DESTINATION ${package_dir})
  install(FILES rpc/torch/libtorch.cmake DESTINATION ${package_dir})
  if(SKBUILD)
    set(torch_dir "\${CMAKE_CURRENT_LIST_DIR}/../../../../torch")
  endif()
endif()

set(generated ${PROJECT_BINARY_DIR}/package)
configure_file(cmake/tensorway-config.cmake.in ${generated}/tensorway-config.cmake @ONLY)
write_basic_package_version_file(${generated}/tensorway-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${generated}/tensorway-config.cmake ${generated}/tensorway-config-version.cmake
  DESTINATION ${package_dir})
