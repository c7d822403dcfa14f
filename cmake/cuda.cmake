# Finds the CUDA toolkit's headers. The libraries are opened at run time, so nothing links to them, and the build
# needs neither nvcc nor a driver.
#
#   WARMFUSE_HAVE_CUDA          Whether the CUDA back end is built
#   WARMFUSE_CUDA_MAJOR         The toolkit's major version, as in libnvrtc.so.13
#   WARMFUSE_NVRTC_LIBRARY      The toolkit's own libraries, for the tests; they may be missing
#   WARMFUSE_CUBLASLT_LIBRARY
#   warmfuse_cuda_headers       The target that gives cuda.h, nvrtc.h and cublasLt.h

option(WARMFUSE_CUDA "Build the CUDA back end if the toolkit's headers are found" ON)
set(WARMFUSE_HAVE_CUDA OFF)
if(NOT WARMFUSE_CUDA)
  return()
endif()

set(cuda_roots ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /opt/cuda)
find_path(WARMFUSE_CUDA_INCLUDE_DIR cuda.h HINTS ${cuda_roots} PATH_SUFFIXES include)
foreach(header cuda.h nvrtc.h cublasLt.h)
  if(NOT EXISTS ${WARMFUSE_CUDA_INCLUDE_DIR}/${header})
    message(STATUS "CUDA back end: off, as ${header} was not found (set CUDAToolkit_ROOT)")
    return()
  endif()
endforeach()

file(STRINGS ${WARMFUSE_CUDA_INCLUDE_DIR}/cuda.h cuda_version REGEX "^#define CUDA_VERSION [0-9]+")
string(REGEX MATCH "[0-9]+" cuda_version "${cuda_version}")
math(EXPR WARMFUSE_CUDA_MAJOR "${cuda_version} / 1000")
if(WARMFUSE_CUDA_MAJOR LESS 13)
  message(STATUS "CUDA back end: off, as it needs CUDA 13 and found ${WARMFUSE_CUDA_MAJOR}")
  return()
endif()

get_filename_component(cuda_root ${WARMFUSE_CUDA_INCLUDE_DIR} DIRECTORY)
find_library(WARMFUSE_NVRTC_LIBRARY libnvrtc.so.${WARMFUSE_CUDA_MAJOR} HINTS ${cuda_root} PATH_SUFFIXES lib64 lib)
find_library(WARMFUSE_CUBLASLT_LIBRARY libcublasLt.so.${WARMFUSE_CUDA_MAJOR} HINTS ${cuda_root} PATH_SUFFIXES lib64 lib)

add_library(warmfuse_cuda_headers INTERFACE)
target_include_directories(warmfuse_cuda_headers SYSTEM INTERFACE ${WARMFUSE_CUDA_INCLUDE_DIR})
set(WARMFUSE_HAVE_CUDA ON)
message(STATUS "CUDA back end: on, with the headers in ${WARMFUSE_CUDA_INCLUDE_DIR}")
