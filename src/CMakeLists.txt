# One library per folder, each linked to the one below it.
function(warmfuse_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  # With WARMFUSE_CUDA off, one file stands in for the CUDA back end.
  if(WARMFUSE_HAVE_CUDA)
    list(FILTER sources EXCLUDE REGEX "/cuda/absent.cpp$")
  else()
    list(FILTER sources EXCLUDE REGEX "/(codegen|jit)/cuda/[a-z_]+.cpp$")
  endif()
  # So it is with ONNX.
  if(WARMFUSE_HAVE_ONNX)
    list(FILTER sources EXCLUDE REGEX "/onnx/file/absent.cpp$")
  else()
    list(FILTER sources EXCLUDE REGEX "/onnx/file/proto_[a-z]+.cpp$")
  endif()
  add_library(warmfuse_${name} STATIC ${sources})
  target_link_libraries(warmfuse_${name} PUBLIC ${ARGN})
  # The same objects serve programs, the shared library and Python's extension. The public headers mark what shows.
  set_target_properties(warmfuse_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                                                    VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(warmfuse_${name} PRIVATE -fno-semantic-interposition)
endfunction()

warmfuse_layer(support fmt::fmt Threads::Threads)
target_include_directories(warmfuse_support PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
set_source_files_properties(support/version.cpp PROPERTIES COMPILE_DEFINITIONS WARMFUSE_VERSION="${PROJECT_VERSION}")
warmfuse_layer(cache warmfuse_support)
target_include_directories(warmfuse_cache SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
warmfuse_layer(ir warmfuse_cache)
warmfuse_layer(codegen warmfuse_ir warmfuse_llvm)

# The kernel key covers the emitters' sources, so machine code from other sources is never loaded.
function(warmfuse_emitter_version user)
  file(GLOB sources codegen/loop_kernel.* ir/attributes.h ir/op.h ir/random.h support/element.* ${ARGN})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
  foreach(source ${sources})
    file(SHA1 ${source} digest)
    string(SHA1 version "${version}${digest}")
  endforeach()
  set_source_files_properties(${user} PROPERTIES COMPILE_DEFINITIONS WARMFUSE_EMITTER_VERSION="${version}")
endfunction()
warmfuse_emitter_version(codegen/cpu/target.cpp codegen/cpu/*)
warmfuse_emitter_version(codegen/cuda/kernels.cpp codegen/cuda/* ir/attention.*)

warmfuse_layer(passes warmfuse_codegen)
warmfuse_layer(jit warmfuse_passes)
target_link_libraries(warmfuse_jit PRIVATE ${CMAKE_DL_LIBS})
if(WARMFUSE_HAVE_CUDA)
  target_link_libraries(warmfuse_jit PRIVATE warmfuse_cuda_headers)
  add_library(warmfuse_without_cuda OBJECT EXCLUDE_FROM_ALL jit/cuda/absent.cpp) # For the linter.
  target_link_libraries(warmfuse_without_cuda PRIVATE warmfuse_passes)
else()
  target_sources(warmfuse_jit PRIVATE jit/cuda/absent.cpp)
endif()
set_source_files_properties(jit/cpu/folds.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize) # Its loops are not generated.
warmfuse_layer(runtime warmfuse_jit nlohmann_json::nlohmann_json)
target_include_directories(warmfuse_runtime SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
warmfuse_layer(onnx warmfuse_runtime)
if(WARMFUSE_HAVE_ONNX)
  target_link_libraries(warmfuse_onnx PRIVATE warmfuse_onnx_messages)
  add_library(warmfuse_without_onnx OBJECT EXCLUDE_FROM_ALL onnx/file/absent.cpp) # For the linter.
  target_link_libraries(warmfuse_without_onnx PRIVATE warmfuse_runtime)
endif()

# The public headers, and nothing else that the layers see.
add_library(warmfuse_headers INTERFACE)
target_include_directories(warmfuse_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)

# What users link. The headers' inline code and layouts may change with the minor version, so that is part of its name.
add_library(warmfuse SHARED)
add_library(warmfuse::warmfuse ALIAS warmfuse)
foreach(layer ${warmfuse_layers})
  target_sources(warmfuse PRIVATE $<TARGET_OBJECTS:warmfuse_${layer}>)
endforeach()
target_link_libraries(warmfuse PRIVATE warmfuse_onnx) # For the libraries that the layers need.
target_include_directories(warmfuse INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(warmfuse INTERFACE cxx_std_20)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(warmfuse PROPERTIES VERSION ${PROJECT_VERSION} LINK_DEPENDS ${exports} LINKER_LANGUAGE CXX
                                          SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# It stays loaded, since its threads do.
target_link_options(warmfuse PRIVATE LINKER:--version-script=${exports} LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
