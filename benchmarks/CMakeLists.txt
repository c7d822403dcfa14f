find_package(CLI11 REQUIRED)
add_subdirectory(kernels)

# The tests hold these same models and steps to PyTorch's answers, so they link the layers as the tests do.
add_library(warmfuse_models STATIC models.cpp)
target_include_directories(warmfuse_models PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(warmfuse_models PUBLIC warmfuse_headers $<LINK_ONLY:warmfuse_runtime> nlohmann_json::nlohmann_json)

add_executable(warmfuse-bench bench.cpp)
target_link_libraries(warmfuse-bench PRIVATE warmfuse_models CLI11::CLI11)

add_executable(warmfuse-bench-dynamic dynamic.cpp)
target_link_libraries(warmfuse-bench-dynamic PRIVATE warmfuse_models)

add_executable(warmfuse-bench-parallel parallel.cpp)
target_link_libraries(warmfuse-bench-parallel PRIVATE warmfuse_models CLI11::CLI11)
