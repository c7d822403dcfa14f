# Stand-ins for the CUDA driver, NVRTC, cuBLASLt and NCCL, which a test selects by putting WARMFUSE_SIMULATOR_DIR on its
# LD_LIBRARY_PATH. They are never installed.
if(NOT WARMFUSE_HAVE_CUDA OR NOT WARMFUSE_NVRTC_LIBRARY)
  return()
endif()

set(folder ${PROJECT_BINARY_DIR}/simulator)
set(WARMFUSE_SIMULATOR_DIR ${folder} PARENT_SCOPE)

# Without this level, each fma and each step to the next lane is a call.
include(CheckCXXSourceRuns)
check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("x86-64-v3"); }]] WARMFUSE_HOST_HAS_X86_64_V3)

function(stand_in name version)
  set(target warmfuse_simulator_${name})
  add_library(${target} SHARED ${ARGN})
  # The file has the name of the real library, with no links beside it.
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SUFFIX .so.${version}
                                             LIBRARY_OUTPUT_DIRECTORY ${folder} BUILD_RPATH_USE_ORIGIN ON)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF) # Their files reuse short names.
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${target} PRIVATE -O2 -fno-semantic-interposition -fno-math-errno -fno-trapping-math
                                           $<$<BOOL:${WARMFUSE_HOST_HAS_X86_64_V3}>:-march=x86-64-v3>)
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete LINKER:--no-undefined)
  target_link_libraries(${target} PRIVATE warmfuse_cuda_headers fmt::fmt ${CMAKE_DL_LIBS})
endfunction()

file(GLOB driver_sources CONFIGURE_DEPENDS memory.cpp driver/*.cpp ptx/*.cpp)
stand_in(cuda 1 ${driver_sources})
set_source_files_properties(ptx/float_ops.cpp PROPERTIES COMPILE_OPTIONS -frounding-math)

stand_in(nvrtc ${WARMFUSE_CUDA_MAJOR} nvrtc.cpp)
target_compile_definitions(warmfuse_simulator_nvrtc PRIVATE WARMFUSE_NVRTC_LIBRARY="${WARMFUSE_NVRTC_LIBRARY}")

file(GLOB cublaslt_sources CONFIGURE_DEPENDS cublaslt/*.cpp)
stand_in(cublasLt ${WARMFUSE_CUDA_MAJOR} ${cublaslt_sources})
target_link_libraries(warmfuse_simulator_cublasLt PRIVATE warmfuse_simulator_cuda)
set_source_files_properties(cublaslt/product.cpp PROPERTIES COMPILE_OPTIONS -O3)

add_custom_target(warmfuse_simulator DEPENDS warmfuse_simulator_cuda warmfuse_simulator_nvrtc warmfuse_simulator_cublasLt)

if(EXISTS ${WARMFUSE_CUDA_INCLUDE_DIR}/nccl.h)
  stand_in(nccl 2 nccl.cpp)
  target_link_libraries(warmfuse_simulator_nccl PRIVATE warmfuse_simulator_cuda)
  add_dependencies(warmfuse_simulator warmfuse_simulator_nccl)
endif()

# The checker's own tests run in one process, so that each set of kernels is compiled once.
file(GLOB test_sources CONFIGURE_DEPENDS tests/*.cpp)
add_executable(simulator_tests ${test_sources})
target_include_directories(simulator_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(simulator_tests PRIVATE -O0)
target_compile_definitions(simulator_tests PRIVATE WARMFUSE_CUBLASLT_LIBRARY="${WARMFUSE_CUBLASLT_LIBRARY}")
target_link_libraries(simulator_tests PRIVATE GTest::gmock_main warmfuse_cuda_headers ${CMAKE_DL_LIBS}
                      warmfuse_simulator_cuda warmfuse_simulator_nvrtc warmfuse_simulator_cublasLt)
add_test(NAME simulator COMMAND simulator_tests --gtest_brief=1)
set_tests_properties(simulator PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${folder})
