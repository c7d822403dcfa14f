# Finds ONNX's messages and protobuf. ONNX's own CMake package would bring its operator schemas too.
#
#   WARMFUSE_HAVE_ONNX        Whether ONNX files can be read and written
#   WARMFUSE_ONNX_LIBRARIES   The two libraries
#   warmfuse_onnx_messages    The target for code that includes them

option(WARMFUSE_ONNX "Read and write ONNX files if the onnx and protobuf libraries are found" ON)
set(WARMFUSE_HAVE_ONNX OFF)
if(WARMFUSE_ONNX)
  find_library(ONNX_PROTO_LIBRARY onnx_proto)
  find_path(ONNX_INCLUDE_DIR onnx/onnx-ml.pb.h)
endif()
if(WARMFUSE_ONNX AND ONNX_PROTO_LIBRARY AND ONNX_INCLUDE_DIR)
  # The messages need the very protobuf that made them, and a Python environment often has another.
  get_filename_component(onnx_folder ${ONNX_PROTO_LIBRARY} DIRECTORY)
  find_library(ONNX_PROTOBUF_LIBRARY protobuf PATHS ${onnx_folder} NO_DEFAULT_PATH)
  find_path(ONNX_PROTOBUF_INCLUDE_DIR google/protobuf/message.h PATHS ${ONNX_INCLUDE_DIR} NO_DEFAULT_PATH)
endif()
if(NOT WARMFUSE_ONNX OR NOT ONNX_PROTOBUF_LIBRARY OR NOT ONNX_PROTOBUF_INCLUDE_DIR)
  message(STATUS "ONNX: off")
  return()
endif()

set(WARMFUSE_HAVE_ONNX ON)
set(WARMFUSE_ONNX_LIBRARIES ${ONNX_PROTO_LIBRARY} ${ONNX_PROTOBUF_LIBRARY})
add_library(warmfuse_onnx_messages INTERFACE)
target_include_directories(warmfuse_onnx_messages SYSTEM INTERFACE ${ONNX_INCLUDE_DIR} ${ONNX_PROTOBUF_INCLUDE_DIR})
target_compile_definitions(warmfuse_onnx_messages INTERFACE ONNX_NAMESPACE=onnx ONNX_ML=1)
target_link_libraries(warmfuse_onnx_messages INTERFACE ${WARMFUSE_ONNX_LIBRARIES})
message(STATUS "ONNX: on, with ${ONNX_PROTO_LIBRARY}")
