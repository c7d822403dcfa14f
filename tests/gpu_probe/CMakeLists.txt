# It links to the stand-ins only for their names, and has no run path, so the loader chooses real or simulated.
if(NOT TARGET warmfuse_simulator)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(warmfuse-gpu-probe ${sources})
set_target_properties(warmfuse-gpu-probe PROPERTIES SKIP_BUILD_RPATH ON)
target_include_directories(warmfuse-gpu-probe PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(warmfuse-gpu-probe PRIVATE -Og)
target_link_libraries(warmfuse-gpu-probe PRIVATE warmfuse_cuda_headers fmt::fmt ${CMAKE_DL_LIBS}
                      warmfuse_simulator_cuda warmfuse_simulator_nvrtc warmfuse_simulator_cublasLt)

add_test(NAME gpu_probe COMMAND warmfuse-gpu-probe --small)
set_tests_properties(gpu_probe PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${WARMFUSE_SIMULATOR_DIR})
