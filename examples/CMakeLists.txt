find_package(CLI11 REQUIRED)

add_executable(warmfuse-train-gpt train_gpt.cpp)
target_link_libraries(warmfuse-train-gpt PRIVATE warmfuse::warmfuse CLI11::CLI11 fmt::fmt)
# Without a file, the example trains on the project's own text.
target_compile_definitions(warmfuse-train-gpt PRIVATE WARMFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

foreach(example tree_lstm mixture_of_experts physics_informed resnet)
  string(REPLACE "_" "-" program warmfuse-${example})
  add_executable(${program} ${example}.cpp)
  target_link_libraries(${program} PRIVATE warmfuse::warmfuse fmt::fmt)
endforeach()

add_executable(warmfuse-finetune finetune/main.cpp)
target_link_libraries(warmfuse-finetune PRIVATE warmfuse::warmfuse CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
target_include_directories(warmfuse-finetune PRIVATE .)
# It runs finetune/tokens.py from there.
target_compile_definitions(warmfuse-finetune PRIVATE WARMFUSE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
