find_package(benchmark REQUIRED)

# It measures the machine's limits on the library's own threads, so it sees more than the public API.
add_executable(warmfuse-bench-kernels main.cpp machine.cpp)
target_include_directories(warmfuse-bench-kernels PRIVATE ${PROJECT_SOURCE_DIR}/benchmarks)
target_link_libraries(warmfuse-bench-kernels PRIVATE warmfuse_runtime benchmark::benchmark ${CMAKE_DL_LIBS})
target_compile_options(warmfuse-bench-kernels PRIVATE -ffp-contract=fast)
