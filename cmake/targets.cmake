# Settings and helpers that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# Most of a file's time goes to headers, so each target is compiled as one unit.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

add_compile_options(-Wall -Wextra -fno-semantic-interposition -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(TENSORWAY_WERROR)
  add_compile_options(-Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports overlapping copies inside std::string's own operator+.
  add_compile_options(-Wno-restrict)
endif()
if(TENSORWAY_SANITIZE)
  add_compile_options(-fsanitize=${TENSORWAY_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TENSORWAY_SANITIZE})
endif()

# Sets `result` to the folder of a package of the build's Python. The second look, with -E, sees past pip's build
# isolation into the environment that is being installed into.
function(tensorway_find_python_package result package)
  foreach(flag "" -E)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${flag} -c
              "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(folder)
      break()
    endif()
  endforeach()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# For the summary at the end of the configuration.
function(tensorway_leave_out what reason)
  set_property(GLOBAL APPEND_STRING PROPERTY TENSORWAY_LEFT_OUT "\n     left out: ${what} (${reason})")
endfunction()

# One layer of libtensorway. It sees its own include/ and src/, and only the include/ of the layers that it
# links, which is what keeps the layers apart.
function(tensorway_add_layer name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/src)
endfunction()

# A backend that libtensorway loads on demand, as lib/tensorway/NAME.so. The target is tensorway_plugin_NAME.
add_custom_target(tensorway_plugins)
function(tensorway_add_plugin name)
  set(target tensorway_plugin_${name})
  add_library(${target} MODULE ${ARGN})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} PREFIX ""
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/tensorway
    CXX_VISIBILITY_PRESET hidden
    INSTALL_RPATH "$ORIGIN/..")
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/channels/plugins)
  target_link_libraries(${target} PRIVATE tensorway::tensorway)
  add_dependencies(tensorway_plugins ${target})
  set_property(GLOBAL APPEND PROPERTY TENSORWAY_PLUGINS ${target})
endfunction()
