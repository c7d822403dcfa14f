# Finds what the library needs. Nothing is downloaded: scripts/setup installs these on Debian and Ubuntu.

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# LLVM's package matches only one version at a time, so it is asked for none.
find_package(LLVM REQUIRED CONFIG HINTS /usr/lib/llvm-19 /usr/lib/llvm-22)
if(LLVM_VERSION_MAJOR LESS 19)
  message(FATAL_ERROR "warmfuse needs LLVM 19 or later, and ${LLVM_DIR} has ${LLVM_PACKAGE_VERSION}: set LLVM_DIR")
elseif(NOT LLVM_VERSION_MAJOR MATCHES "^(19|22)$")
  message(WARNING "warmfuse is tested with LLVM 19 and 22, and this is ${LLVM_PACKAGE_VERSION}: run the tests")
endif()
message(STATUS "LLVM: ${LLVM_PACKAGE_VERSION}, from ${LLVM_DIR}")

add_library(warmfuse_llvm INTERFACE)
target_include_directories(warmfuse_llvm SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(warmfuse_llvm INTERFACE LLVM)

include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/onnx.cmake)
