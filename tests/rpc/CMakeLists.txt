add_executable(rpc_worker worker_main.cc)
target_link_libraries(rpc_worker PRIVATE tensorway::tensorway)
target_include_directories(rpc_worker PRIVATE ${PROJECT_SOURCE_DIR}/tests)

# The library does not export it.
set(references ${PROJECT_SOURCE_DIR}/rpc/src/references)
add_library(rpc_ledger STATIC ${references}/note_queue.cc ${references}/ledger.cc)
set_target_properties(rpc_ledger PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(rpc_ledger PUBLIC ${PROJECT_SOURCE_DIR}/rpc/src)
target_link_libraries(rpc_ledger PUBLIC tensorway::tensorway PRIVATE fmt::fmt)

tensorway_add_test(rpc_test actor_test.cc barrier_test.cc budget_test.cc call_test.cc delivery_test.cc
  flow_test.cc ledger_test.cc membership_test.cc message_test.cc open_group_test.cc process_test.cc reference_test.cc)
target_link_libraries(rpc_test PRIVATE rpc_ledger)
target_compile_definitions(rpc_test PRIVATE WORKER_PROGRAM="$<TARGET_FILE:rpc_worker>")
add_dependencies(rpc_test rpc_worker)
