find_package(GTest REQUIRED)
include(GoogleTest)
find_program(WARMFUSE_PYTHON3 python3)

add_library(warmfuse_sanitizers OBJECT sanitizers.cpp)
add_library(warmfuse_test_support OBJECT reseed.cpp ../tools/selftest/oracle_scope.cpp)
target_include_directories(warmfuse_test_support PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(warmfuse_test_support PRIVATE GTest::gtest warmfuse_runtime)

# A program of the tests in a list of folders. Tests are not optimised: that would triple their build and gain nothing.
function(warmfuse_test_program name folders)
  list(TRANSFORM folders APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS ${folders})
  add_executable(${name}_tests ${sources})
  target_include_directories(${name}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_tests PRIVATE -O0)
  target_compile_definitions(${name}_tests PRIVATE WARMFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                                   WARMFUSE_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
  target_link_libraries(${name}_tests PRIVATE GTest::gmock_main warmfuse_sanitizers ${ARGN})
  if(warmfuse_runtime IN_LIST ARGN)
    target_link_libraries(${name}_tests PRIVATE warmfuse_test_support)
  endif()
endfunction()

# The folders mirror src/. Each is a program of its name, but for these, which share one as linking is slow.
set(runtime_folders ir runtime/record runtime/nn runtime/optim runtime/io)
set(capture_folders fusions runtime/tensor runtime/run runtime/autograd runtime/capture runtime/func)
set(ops_folders runtime/ops)

function(warmfuse_tests name)
  if(NOT ${name}_folders)
    set(${name}_folders ${name})
  endif()
  warmfuse_test_program(${name} "${${name}_folders}" ${ARGN})
  if(name STREQUAL pitfalls)
    set(properties COST 50) # One of them takes a minute, and must not start last.
  endif()
  gtest_discover_tests(${name}_tests DISCOVERY_MODE PRE_TEST
                       PROPERTIES ENVIRONMENT_MODIFICATION WARMFUSE_VERIFY=set:1
                                  ENVIRONMENT WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache ${properties})
endfunction()

add_subdirectory(simulator)
add_subdirectory(gpu_probe)

foreach(layer support cache codegen passes jit)
  warmfuse_tests(${layer} warmfuse_${layer})
endforeach()
if(WARMFUSE_HAVE_ONNX)
  list(APPEND runtime_folders onnx)
endif()
warmfuse_tests(runtime warmfuse_runtime warmfuse_onnx)
warmfuse_tests(capture warmfuse_runtime)
set_source_files_properties(runtime/run/source_line_test.cpp PROPERTIES COMPILE_OPTIONS -g1)
add_test(NAME BFloat16.WithAnEmulatedDotProduct COMMAND capture_tests --gtest_filter=BFloat16.*:*SixteenBits*:Epilogues.AMatmulSums*:ZeroRows.Both*:ZeroRows.Nan*)
set_tests_properties(BFloat16.WithAnEmulatedDotProduct PROPERTIES ENVIRONMENT
                     "WARMFUSE_CPU=emulate-bf16;WARMFUSE_VERIFY=1;WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")
warmfuse_tests(ops warmfuse_runtime)
warmfuse_tests(random warmfuse_runtime)
add_test(NAME RandomPrograms.OnAvx2 COMMAND random_tests --gtest_filter=-*Unfused*)
set_tests_properties(RandomPrograms.OnAvx2 PROPERTIES ENVIRONMENT
                     "WARMFUSE_CPU=avx2;WARMFUSE_TEST_SEED=100;WARMFUSE_VERIFY=1;WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")
warmfuse_tests(pitfalls warmfuse_runtime)
add_subdirectory(docs)
# The Python tests compare their layers with this program's.
add_executable(layer_samples ${PROJECT_SOURCE_DIR}/python/tests/layer_samples.cpp)
target_compile_options(layer_samples PRIVATE -O0)
target_link_libraries(layer_samples PRIVATE warmfuse_runtime warmfuse_sanitizers)
include(other_settings.cmake)
if(WARMFUSE_BUILD_PROGRAMS)
  warmfuse_tests(programs warmfuse_runtime warmfuse_models)
  add_dependencies(programs_tests warmfuse-bench warmfuse-train-gpt warmfuse-tree-lstm
                   warmfuse-mixture-of-experts warmfuse-physics-informed warmfuse-resnet)
  warmfuse_tests(tools warmfuse_runtime warmfuse_tools)
  add_dependencies(tools_tests warmfuse_command warmfuse-bench)
  include(process_replay.cmake)
  include(includes.cmake)
  add_subdirectory(fuzz)
  add_subdirectory(cuda)
  add_subdirectory(runtime/distributed)
  add_subdirectory(hosts)
  add_subdirectory(install)
endif()
