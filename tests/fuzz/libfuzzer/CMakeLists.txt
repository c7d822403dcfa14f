# The readers of the folder above, under libFuzzer. scripts/fuzz builds and runs it.
option(WARMFUSE_FUZZ "Build warmfuse-fuzz, which needs Clang" OFF)

add_library(warmfuse_fuzz_main OBJECT EXCLUDE_FROM_ALL main.cpp) # In any build, for the linter.
target_include_directories(warmfuse_fuzz_main PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(warmfuse_fuzz_main PUBLIC warmfuse_runtime warmfuse_tools)
if(NOT WARMFUSE_FUZZ)
  return()
endif()

add_executable(warmfuse-fuzz ../readers.cpp)
target_link_libraries(warmfuse-fuzz PRIVATE warmfuse_fuzz_main)
target_link_options(warmfuse-fuzz PRIVATE -fsanitize=fuzzer)
# Only the parsers steer it and are optimised, which keeps both the build and each run short.
set(steering -O1 -fsanitize=fuzzer-no-link)
target_compile_options(warmfuse_tools PRIVATE ${steering})
target_compile_options(warmfuse-fuzz PRIVATE -O1)
set(parsers cache/disk_entry runtime/io/checkpoint runtime/nn/state runtime/optim/optimizer runtime/io/safetensors
            runtime/io/safetensors_header support/settings support/text)
list(TRANSFORM parsers REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
set_source_files_properties(${parsers} DIRECTORY ${PROJECT_SOURCE_DIR}/src PROPERTIES COMPILE_OPTIONS "${steering}")
