# Installs the build tree BUILD, moves the result, and uses it as a user would. With SOURCE, the user's project
# builds that source tree instead.

function(must)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

set(prefix "${SCRATCH}/moved prefix")
file(REMOVE_RECURSE ${SCRATCH})
if(SOURCE)
  must(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${SCRATCH} -G ${GENERATOR}
    -DCMAKE_CXX_COMPILER=${COMPILER} -DSOURCE=${SOURCE})
  must(${CMAKE_COMMAND} --build ${SCRATCH} --parallel 1)
  must(${CMAKE_CTEST_COMMAND} --test-dir ${SCRATCH} --output-on-failure --no-tests=error)
  file(REMOVE_RECURSE ${SCRATCH})
  return()
endif()

must(${CMAKE_COMMAND} --install ${BUILD} --prefix ${SCRATCH}/prefix)
file(RENAME ${SCRATCH}/prefix ${prefix})

must(${prefix}/bin/tensorway doctor)
must(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${SCRATCH}/consumer -G ${GENERATOR}
  -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_PREFIX_PATH=${prefix} -DWITH_TORCH=${WITH_TORCH})
must(${CMAKE_COMMAND} --build ${SCRATCH}/consumer --parallel 1)
must(${CMAKE_CTEST_COMMAND} --test-dir ${SCRATCH}/consumer --output-on-failure --no-tests=error)

must(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/../../examples/plugin -B ${SCRATCH}/plugin -G ${GENERATOR}
  -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_BUILD_TYPE=Release)
must(${CMAKE_COMMAND} --build ${SCRATCH}/plugin)
# The file lists no other channel, and a run that skips everything fails.
must(${prefix}/bin/tensorway conformance --config ${SCRATCH}/plugin/chunked.toml --transport tcp --max-size 8MiB)
file(REMOVE_RECURSE ${SCRATCH})
