# One program, whose tests hold at any number of ranks. CTest runs it alone, and under mpirun on this host.
warmfuse_test_program(distributed ${CMAKE_CURRENT_SOURCE_DIR} warmfuse_runtime)
target_include_directories(distributed_tests PRIVATE ${PROJECT_SOURCE_DIR}/examples)
add_dependencies(distributed_tests warmfuse-train-gpt warmfuse_command)

# Shared memory and the loopback interface only; as any user, and with more ranks than cores.
set(environment WARMFUSE_VERIFY=1 WARMFUSE_TIMEOUT_S=120 WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache
                OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_plm=isolated
                OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)

# Debian gives each launcher a name of its own.
find_program(WARMFUSE_MPIRUN NAMES mpirun.openmpi mpirun DOC "Open MPI's launcher, for the tests")
find_program(WARMFUSE_MPICH_MPIRUN NAMES mpirun.mpich mpiexec.hydra DOC "MPICH's launcher, for the tests")
set(mpirun ${WARMFUSE_MPIRUN})

# The rest of the arguments are settings.
function(distributed_test name ranks filter)
  if(ranks GREATER 1)
    set(launcher ${mpirun} -n ${ranks})
  endif()
  add_test(NAME distributed.${name}
           COMMAND ${launcher} $<TARGET_FILE:distributed_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(distributed.${name} PROPERTIES ENVIRONMENT "${environment};${ARGN}" COST 50)
endfunction()

distributed_test(one_rank 1 -*Job.*:*Peers*)
if(NOT WARMFUSE_MPIRUN)
  return()
endif()
distributed_test(two_ranks 2 -*Job.*:*Alone*)
distributed_test(four_ranks 4 -*Job.*:*Alone*)
# These start the demo too, which lacks the tests' list of Open MPI's leaks.
distributed_test(whole_jobs 1 Job.* WARMFUSE_TEST_MPIRUN=${mpirun} LSAN_OPTIONS=detect_leaks=0)
if(TARGET warmfuse_simulator_nccl AND NOT WARMFUSE_TEST_ON_GPU)
  add_dependencies(distributed_tests warmfuse_simulator)
  target_compile_definitions(distributed_tests PRIVATE WARMFUSE_SIMULATOR_DIR="${WARMFUSE_SIMULATOR_DIR}")
  distributed_test(simulated_gpus 2 *AnyDevice* WARMFUSE_DEVICE=cuda LD_LIBRARY_PATH=${WARMFUSE_SIMULATOR_DIR}
                   WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/simulator-cache)
endif()
if(WARMFUSE_MPICH_MPIRUN)
  set(mpirun ${WARMFUSE_MPICH_MPIRUN})
  if(WARMFUSE_SANITIZE MATCHES thread)
    list(APPEND environment UCX_MEM_EVENTS=no) # Its hooks on mmap crash ThreadSanitizer, in any program of MPICH's.
  endif()
  distributed_test(mpich 2 Collectives.*:Ring.*-*Alone*)
  distributed_test(mpich_jobs 1 MpichJob.* WARMFUSE_TEST_MPIRUN=${mpirun})
endif()
