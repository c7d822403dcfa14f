# The tests of the CUDA back end, and the other folders' tests with the GPU as their default device. CTest runs them on
# the simulator; with -DWARMFUSE_TEST_ON_GPU=ON it uses the real driver.
option(WARMFUSE_TEST_ON_GPU "Run the CUDA tests on a real GPU" OFF)
if(NOT WARMFUSE_SIMULATOR_DIR)
  return()
endif()

warmfuse_test_program(cuda ${CMAKE_CURRENT_SOURCE_DIR} warmfuse_runtime warmfuse_cuda_headers ${CMAKE_DL_LIBS})
add_dependencies(cuda_tests warmfuse_simulator warmfuse-bench warmfuse-train-gpt warmfuse_command)

if(WARMFUSE_TEST_ON_GPU)
  set(environment WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
else()
  set(environment WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/simulator-cache LD_LIBRARY_PATH=${WARMFUSE_SIMULATOR_DIR})
endif()

# Many tests share a process, as each process must load NVRTC. The rest of the arguments are settings.
function(gpu_test name program filter)
  add_test(NAME gpu.${name} COMMAND ${program} --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(gpu.${name} PROPERTIES ENVIRONMENT "${environment};WARMFUSE_VERIFY=1;${ARGN}" COST 100)
endfunction()

gpu_test(spills_sm_80 cuda_tests Sm/*/80)
gpu_test(spills_sm_90 cuda_tests Sm/*/90)
gpu_test(back_end cuda_tests -Sm/*:Tuning.*)
gpu_test(tuning cuda_tests Tuning.* WARMFUSE_DISK_CACHE_MB=0)
gpu_test(plain_attention cuda_tests *Bf16*:*/Float16 WARMFUSE_CUDA_TENSOR_CORES=0)
gpu_test(oldest_architecture cuda_tests *Bf16OddWidths:*Bf16Causal:*/SplitByColumns WARMFUSE_SIMULATOR_ARCH=75)
gpu_test(golden programs_tests *Golden* WARMFUSE_DEVICE=cuda)
# These expect a bad index to throw from its own call. The setting also lets the checker see every buffer's edges.
set(in_step WARMFUSE_DEVICE=cuda WARMFUSE_CUDA_SYNC=1)
gpu_test(ops ops_tests -*OnCpu* ${in_step})
gpu_test(fusions capture_tests -*OnCpu* ${in_step})
gpu_test(pitfalls pitfalls_tests */Keys.*:*/Numbers.*:*/Shapes.*-*OnCpu* ${in_step})
gpu_test(second_process pitfalls_tests DiskCache.ASecondProcess* ${in_step})
# Each kernel takes NVRTC a tenth of a second, so this leaves out what only repeats the primitives in other mixtures.
gpu_test(primitives runtime_tests -*OnCpu*:*Derivative* ${in_step})
gpu_test(random_programs random_tests *Agree* WARMFUSE_TEST_PROGRAMS=10 WARMFUSE_TEST_SEED=201 ${in_step})
gpu_test(dynamic_programs random_tests *WhenBatched WARMFUSE_TEST_PROGRAMS=2 ${in_step})
gpu_test(looped_programs random_tests *WhenRolled WARMFUSE_TEST_PROGRAMS=2 ${in_step})

add_test(NAME gpu.selftest COMMAND warmfuse_command selftest --device cuda)
set_tests_properties(gpu.selftest PROPERTIES ENVIRONMENT "${environment}" COST 100)

add_test(NAME gpu.declarations_agree COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-declarations ${WARMFUSE_CUDA_INCLUDE_DIR})
add_test(NAME gpu.declarations_suffice COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-declarations)
set_tests_properties(gpu.declarations_agree gpu.declarations_suffice PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})

# The toolkit's stub has the real driver's symbols, and says that it is a stub only once all have been found.
get_filename_component(toolkit_libraries ${WARMFUSE_NVRTC_LIBRARY} DIRECTORY)
if(EXISTS ${toolkit_libraries}/stubs/libcuda.so)
  file(CREATE_LINK ${toolkit_libraries}/stubs/libcuda.so ${CMAKE_CURRENT_BINARY_DIR}/libcuda.so.1 SYMBOLIC)
  add_test(NAME gpu.driver_symbols COMMAND warmfuse_command info)
  set_tests_properties(gpu.driver_symbols PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}
                                                     PASS_REGULAR_EXPRESSION "is the toolkit's stub")
endif()
