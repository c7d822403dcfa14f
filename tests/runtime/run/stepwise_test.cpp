// Functions that keep needing new kernels, and so come to run op by op.

#include <gtest/gtest.h>

#include <cstdint>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

/// Each seed gives other ops, and so other kernels.
Tensor wander(Tensor h, const Tensor& weight, std::uint64_t seed) {
  for (int i = 0; i < 12; ++i) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    const std::uint64_t choice = seed >> 62;
    h = choice == 0 ? -h : choice == 1 ? h * weight : choice == 2 ? h + weight : (h * h).mul_(0.5);
  }
  return h;
}

struct Wanderer {
  Tensor weight = full({3}, 0.25).requires_grad_();
  Tensor calls = zeros({});
  optim::SGD optimizer{Tensors{weight}, {.lr = 0.01}};

  Tensor step(int seed, std::int64_t index = 0) {
    optimizer.zero_grad();
    const Tensor h = wander(weight * 0.5, weight, seed);
    calls.add_(1);
    const Tensor loss = sum(index_select(h, 0, tensor({index})));
    loss.backward();
    optimizer.step();
    return loss.detach();
  }
};

TEST(Stepwise, FunctionThatMakesUpItsOpsStopsMakingKernelsUntilItRepeats) {
  clear_core_cache();
  Wanderer model;
  auto step = jit([&](int seed) { return model.step(seed); });
  const auto kernels = [&] { return step.stats().kernels_compiled + step.stats().kernels_loaded; };
  const auto runs_of = [&](int seed) {
    const Stats before = step.stats();
    step(seed);
    return step.stats().hits + step.stats().misses - before.hits - before.misses;
  };
  for (int seed = 0; seed < 8; ++seed) EXPECT_EQ(runs_of(seed), 1);
  for (int seed = 8; seed < 20; ++seed) EXPECT_GT(runs_of(seed), 12);
  const std::int64_t warm = kernels();
  for (int seed = 20; seed < 30; ++seed) step(seed);
  EXPECT_EQ(kernels(), warm);
  EXPECT_GT(runs_of(25), 12);
  EXPECT_EQ(runs_of(25), 1);
}

TEST(Stepwise, TrainsAsTheOracleDoes) {
  const auto train = [] {
    clear_core_cache();
    Wanderer model;
    auto step = jit([&](int seed) { return model.step(seed); });
    Tensors results;
    for (int seed = 0; seed < 14; ++seed) results.push_back(step(seed));
    results.push_back(model.weight.detach());
    results.push_back(model.calls);
    return results;
  };
  expect_close(train(), by_oracle(train));
}

TEST(Stepwise, FailureChangesNoTensorFromOutsideOnCpu) {
  clear_core_cache();
  Wanderer model;
  auto step = jit([&](int seed, std::int64_t index) { return model.step(seed, index); });
  for (int seed = 0; seed < 10; ++seed) step(seed, 0);
  const Tensor before = model.weight.detach().clone();
  expect_error([&] { step(10, 3); }, "index 3 is out of range");
  EXPECT_EQ(model.calls.item<float>(), 10);
  expect_close(model.weight.detach(), before, 0);
}

TEST(Stepwise, FailureAfterTheBackwardLeavesNoGradientOnCpu) {
  clear_core_cache();
  const Tensor weight = full({3}, 0.25).requires_grad_();
  auto step = jit([&](int seed, std::int64_t index) {
    weight.set_grad({});
    sum(wander(weight * 0.5, weight, seed)).backward();
    return index_select(weight.detach(), 0, tensor({index}));
  });
  for (int seed = 0; seed < 10; ++seed) step(seed, 0);
  expect_error([&] { step(10, 3); }, "index 3 is out of range");
  EXPECT_FALSE(weight.grad().defined());
}

}  // namespace
}  // namespace warmfuse::test
