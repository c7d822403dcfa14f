# Jobs on several hosts, which are network namespaces. scripts/check-hosts runs the slower ones.
add_executable(hosts_trainer trainer.cpp)
target_compile_options(hosts_trainer PRIVATE -O0)
target_link_libraries(hosts_trainer PRIVATE warmfuse_runtime warmfuse_sanitizers)

if(NOT WARMFUSE_MPIRUN OR NOT WARMFUSE_PYTHON3)
  return()
endif()
set(python ${WARMFUSE_PYTHON3} -B)
add_test(NAME hosts.ring COMMAND ${python} ${CMAKE_CURRENT_SOURCE_DIR}/run.py --mpirun ${WARMFUSE_MPIRUN} --hosts 3
                                 $<TARGET_FILE:distributed_tests> --gtest_filter=Ring.*)
add_test(NAME hosts.failures COMMAND ${python} ${CMAKE_CURRENT_SOURCE_DIR}/failures.py $<TARGET_FILE:hosts_trainer>
                                     --mpirun ${WARMFUSE_MPIRUN} --faults kill-save cut-step)
# They are skipped where a process may not make namespaces, as in most containers.
set_tests_properties(hosts.ring hosts.failures PROPERTIES SKIP_RETURN_CODE 77 COST 50 ENVIRONMENT
                     "WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")
