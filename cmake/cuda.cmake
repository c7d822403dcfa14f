# Sets up the CUDA back end. Its libraries are opened at run time, so nothing links to them, and the build needs no part
# of CUDA. With the toolkit's headers it also gains NCCL and NVTX, and the tests can be built.
#
#   WARMFUSE_HAVE_CUDA          Whether the CUDA back end is built
#   WARMFUSE_CUDA_MAJOR         The toolkit's major version, as in libnvrtc.so.13
#   WARMFUSE_NVRTC_LIBRARY      The toolkit's own libraries, for the tests; they may be missing
#   WARMFUSE_CUBLASLT_LIBRARY
#   warmfuse_cuda_headers       The target that gives cuda.h, nvrtc.h and cublasLt.h, if they are found

option(WARMFUSE_CUDA "Build the CUDA back end" ON)
set(WARMFUSE_HAVE_CUDA ${WARMFUSE_CUDA})
if(NOT WARMFUSE_CUDA)
  return()
endif()

add_library(warmfuse_cuda_headers INTERFACE)

set(cuda_roots ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /opt/cuda)
find_path(WARMFUSE_CUDA_INCLUDE_DIR cuda.h HINTS ${cuda_roots} PATH_SUFFIXES include)
foreach(header cuda.h nvrtc.h cublasLt.h)
  if(NOT EXISTS ${WARMFUSE_CUDA_INCLUDE_DIR}/${header})
    message(STATUS "CUDA back end: on, but without NCCL, as ${header} was not found (set CUDAToolkit_ROOT)")
    return()
  endif()
endforeach()

file(STRINGS ${WARMFUSE_CUDA_INCLUDE_DIR}/cuda.h cuda_version REGEX "^#define CUDA_VERSION [0-9]+")
string(REGEX MATCH "[0-9]+" cuda_version "${cuda_version}")
math(EXPR WARMFUSE_CUDA_MAJOR "${cuda_version} / 1000")
if(cuda_version LESS 12040)
  message(STATUS "CUDA back end: on, but without NCCL, as the headers are older than CUDA 12.4")
  return()
endif()

get_filename_component(cuda_root ${WARMFUSE_CUDA_INCLUDE_DIR} DIRECTORY)
# The simulator is written for these.
if(WARMFUSE_CUDA_MAJOR GREATER_EQUAL 13)
  find_library(WARMFUSE_NVRTC_LIBRARY libnvrtc.so.${WARMFUSE_CUDA_MAJOR} HINTS ${cuda_root} PATH_SUFFIXES lib64 lib)
  find_library(WARMFUSE_CUBLASLT_LIBRARY libcublasLt.so.${WARMFUSE_CUDA_MAJOR} HINTS ${cuda_root} PATH_SUFFIXES lib64 lib)
endif()

target_include_directories(warmfuse_cuda_headers SYSTEM INTERFACE ${WARMFUSE_CUDA_INCLUDE_DIR})
target_compile_definitions(warmfuse_cuda_headers INTERFACE WARMFUSE_TOOLKIT_HEADERS)
message(STATUS "CUDA back end: on, with the headers in ${WARMFUSE_CUDA_INCLUDE_DIR}")
