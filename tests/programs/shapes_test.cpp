#include <nlohmann/json.hpp>

#include "jit/memory.h"
#include "models.h"
#include "modes.h"

namespace warmfuse::test {
namespace {

// A narrow GPT, so that every shape can be tried; warmfuse-bench-dynamic does the same with gpt-small.
TEST(ChangingShapes, AGptNeedsFewKernelsAndFlatMemoryForEveryBatchAndLength) {
  const benchmarks::Workload workload = benchmarks::make_workload(
      {{"model", "gpt"}, {"batch", 19}, {"time", 64}, {"width", 16}, {"heads", 2}, {"layers", 1}, {"vocab", 11}});
  const benchmarks::Step step = benchmarks::make_training_step(workload, benchmarks::Mode::Once);
  const auto run = [&](int batch, int length) {
    const auto cut = [&](const Tensor& t) {
      return tensor(t.slice(0, 0, batch).slice(1, 0, length).to_vector<std::int64_t>(), {batch, length});
    };
    ASSERT_TRUE(std::isfinite(step(cut(workload.x), cut(workload.y)).item<float>()));
  };
  const auto memory = [] { return exec::memory_usage().in_use + exec::memory_usage().idle; };

  clear_core_cache();
  const std::int64_t kernels_before = kernels_made();
  run(19, 64);
  run(19, 64);
  const std::int64_t kernels_of_one = kernels_made() - kernels_before;
  const std::int64_t memory_of_one = memory();
  for (int batch = 2; batch <= 19; ++batch) {
    for (int length = 8; length <= 64; ++length) run(batch, length);
  }
  EXPECT_LE(kernels_made() - kernels_before, 2 * kernels_of_one);
  EXPECT_LE(memory(), memory_of_one * 3 / 2);
  EXPECT_LE(core_cache_info().bytes, core_cache_info().limit_bytes);
}

}  // namespace
}  // namespace warmfuse::test
