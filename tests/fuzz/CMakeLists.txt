# Each thing that warmfuse parses: briefly in the tests, and at length under libFuzzer, which scripts/fuzz runs.
option(WARMFUSE_FUZZ "Build warmfuse-fuzz, which needs Clang" OFF)

add_library(warmfuse_fuzz_readers STATIC checks.cpp mutations.cpp own_files.cpp readers.cpp rehearsal.cpp
                                         tensor_files.cpp text_files.cpp)
target_include_directories(warmfuse_fuzz_readers PUBLIC .. PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_compile_options(warmfuse_fuzz_readers PRIVATE -O0)
target_compile_definitions(warmfuse_fuzz_readers PRIVATE WARMFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                                         WARMFUSE_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_link_libraries(warmfuse_fuzz_readers PUBLIC warmfuse_onnx warmfuse_tools)
if(WARMFUSE_HAVE_ONNX)
  target_sources(warmfuse_fuzz_readers PRIVATE onnx/models.cpp onnx/mutator.cpp onnx/seeds.cpp)
  # The parser has a MAP_TYPE, which is a macro in sys/mman.h.
  set_source_files_properties(onnx/seeds.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_definitions(warmfuse_fuzz_readers PRIVATE WARMFUSE_FUZZ_ONNX)
  find_library(ONNX_LIBRARY onnx HINTS ${onnx_folder} REQUIRED) # It has the parser of the seeds' text.
  target_link_libraries(warmfuse_fuzz_readers PRIVATE ${ONNX_LIBRARY} warmfuse_onnx_messages)
endif()
set(fuzz_folders short)
warmfuse_tests(fuzz warmfuse_runtime warmfuse_fuzz_readers)

add_library(warmfuse_fuzz_main OBJECT EXCLUDE_FROM_ALL main.cpp) # In any build, for the linter.
target_link_libraries(warmfuse_fuzz_main PUBLIC warmfuse_fuzz_readers)
if(NOT WARMFUSE_FUZZ)
  return()
endif()

add_executable(warmfuse-fuzz)
target_link_libraries(warmfuse-fuzz PRIVATE warmfuse_fuzz_main)
target_link_options(warmfuse-fuzz PRIVATE -fsanitize=fuzzer)
# Only the parsers steer it, and only the smaller ones are optimised, which keeps both the build and each run short.
set(steering -O1 -fsanitize=fuzzer-no-link)
target_compile_options(warmfuse_tools PRIVATE ${steering})
set_source_files_properties(text_files.cpp PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link) # For the examples.
target_compile_options(warmfuse_onnx PRIVATE -fsanitize=fuzzer-no-link)
set(parsers contents folder generators load named_state safetensors_header safetensors_index safetensors_reader)
list(TRANSFORM parsers PREPEND runtime/io/)
list(APPEND parsers cache/disk_entry runtime/ops/einsum runtime/optim/state_dict support/settings support/text)
list(TRANSFORM parsers REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
set_source_files_properties(${parsers} DIRECTORY ${PROJECT_SOURCE_DIR}/src PROPERTIES COMPILE_OPTIONS "${steering}")
