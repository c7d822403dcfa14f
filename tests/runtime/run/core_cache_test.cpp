#include <gmock/gmock.h>

#include <thread>

#include "jit/memory.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using ::testing::HasSubstr;

class CoreCache : public ::testing::Test {
 protected:
  void SetUp() override { clear_core_cache(); }
  void TearDown() override { set_core_cache_limit(limit_); }

 private:
  std::int64_t limit_ = core_cache_info().limit_bytes;
};

TEST_F(CoreCache, EqualProgramsOfDifferentFunctionsShareACore) {
  const auto f = jit([](const Tensor& x) { return tanh(x) * 2; });
  const auto g = jit([](const Tensor& x) { return tanh(x) * 3; });
  f(ones({4}));
  expect_values(g(full({4}, 100.0)), {3, 3, 3, 3});
  EXPECT_EQ(g.stats().misses, 0);
  EXPECT_EQ(g.stats().hits, 1);
}

TEST_F(CoreCache, ItStaysWithinItsLimitAndKeepsWhatIsInUse) {
  constexpr std::int64_t limit = 200'000;
  set_core_cache_limit(limit);
  const auto hot = jit([](const Tensor& x) { return x * x; });
  const auto cold = jit([](const Tensor& x) { return x.sum(); });
  const Tensor x = ones({3});
  for (int size = 2; size < 200; ++size) {
    hot(x);
    expect_values(cold(ones({size})), {static_cast<double>(size)});
    ASSERT_LE(core_cache_info().bytes, limit);
  }
  EXPECT_EQ(hot.stats().misses, 1);
  cold(ones({2}));
  EXPECT_EQ(cold.stats().misses, 199);
}

TEST_F(CoreCache, ACoreInUseIsNotRebuiltOnEveryCall) {
  const auto long_part = [](Tensor x, int layers) {
    for (int i = 0; i < layers; ++i) x = matmul(x, x);
    return x;
  };
  clear_core_cache();
  const Tensor x = eye(4);
  const std::int64_t before = core_cache_info().bytes;
  const std::vector<std::string> unrolled{"roll_loops"};  // So that a core grows with its layers.
  jit(long_part, {.disable_passes = unrolled})(x, 100);
  set_core_cache_limit((core_cache_info().bytes - before) * 3 / 2);
  for (const Capture capture : {Capture::Always, Capture::Once}) {
    const auto too_large = jit(long_part, {.capture = capture, .disable_passes = unrolled});
    for (int call = 0; call < 5; ++call) too_large(x, 300);
    EXPECT_EQ(too_large.stats().misses, 1);
  }
  // Each segment fits, and evicts the other.
  const auto two_parts =
      jit([&] { return long_part(x, 98).sum().item<float>() + long_part(x, 99).sum().item<float>(); },
          {.disable_passes = unrolled});
  for (int call = 0; call < 8; ++call) EXPECT_EQ(two_parts(), 8);
  EXPECT_LE(two_parts.stats().misses, 4);
  clear_core_cache();
  EXPECT_EQ(core_cache_info().kernels, 0);
}

TEST_F(CoreCache, EvictionFreesMachineCodeButNotFromUnderANode) {
  const Tensor x = full({4}, 2.0).requires_grad_();
  Tensor y = jit([](const Tensor& input) { return (input * input).sum(); })(x);
  set_core_cache_limit(0);
  EXPECT_EQ(core_cache_info().cores, 0);
  EXPECT_EQ(core_cache_info().kernels, 1);
  y.backward();
  expect_values(x.grad(), {4, 4, 4, 4});
  y = Tensor();
  EXPECT_EQ(core_cache_info().kernels, 0);
}

TEST_F(CoreCache, CoresOfManyShapesShareOneWorkspaceOnCpu) {
  const Tensor w = randn({64, 64});
  const auto f = jit([&](std::int64_t rows) { return matmul(matmul(matmul(ones({rows, 64}), w), w), w).sum(); },
                     {.disable_passes = {"chain_rows"}});  // A chain would need no workspace.
  const std::int64_t idle = exec::memory_usage().in_use;
  f(8192);
  const std::int64_t largest = exec::memory_usage().in_use;
  EXPECT_GE(largest - idle, f.stats().workspace_bytes);
  for (std::int64_t rows = 8191; rows > 8150; --rows) f(rows);
  EXPECT_LT(exec::memory_usage().in_use, largest + f.stats().workspace_bytes);
  clear_core_cache();
  EXPECT_LE(exec::memory_usage().in_use, largest - f.stats().workspace_bytes);
}

TEST_F(CoreCache, ThreadsRunAndEvictTogether) {
  set_core_cache_limit(60'000);
  const auto f = jit([](const Tensor& x) { return (x * x).sum(); });
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&, t] {
      for (int call = 0; call < 100; ++call) {
        const int size = 2 + (call * 7 + t) % 23;
        const Tensor x = full({size}, 3.0).requires_grad_();
        expect_values(grad(f(x), x).sum(), {6.0 * size});
      }
    });
  }
}

TEST_F(CoreCache, EachMissSaysWhatChangedSinceTheNearestProgram) {
  bool smooth = false;
  nn::Sequential model;
  model.emplace_back<nn::Dropout>(0.5);
  model.eval();
  const auto f = jit([&](int, const Tensor& x) { return model(smooth ? tanh(x) : exp(x)); });
  const auto reason_for = [&](const Tensor& x) { return f(0, x), f.stats().last_miss; };
  EXPECT_EQ(reason_for(ones({12, 64})), "first call");
  EXPECT_EQ(reason_for(ones({12, 96})), "argument 1 was f32[12, 64], is now f32[12, 96]");
  EXPECT_THAT(reason_for(ones({96, 12}).t()), HasSubstr("is now f32[12, 96] with strides [1, 12]"));
  EXPECT_THAT(reason_for(ones({12, 64}).requires_grad_()), HasSubstr("is now f32[12, 64] needing a gradient"));
  smooth = true;
  // A build with debug information names the line too.
  EXPECT_THAT(reason_for(ones({12, 64})),
              ::testing::MatchesRegex(
                  R"(an op( at core_cache_test.cpp:[0-9]+)? was exp f32\[12, 64], is now tanh f32\[12, 64])"));
  model.train();
  EXPECT_THAT(reason_for(ones({12, 64})), HasSubstr("in 0"));
  clear_core_cache();
  EXPECT_THAT(reason_for(ones({12, 64})), HasSubstr("evicted"));
}

TEST_F(CoreCache, ClearingItFreesWhatAChainTookOnCpu) {
  const Tensor x = ones({50, 8});
  const Tensor w = ones({100'000, 8});
  const std::int64_t before = exec::memory_usage().in_use;
  jit([&] { return matmul(relu(linear(x, w)), w); })();
  clear_core_cache();
  EXPECT_LT(exec::memory_usage().in_use - before, 50 * 100'000);  // A quarter of the hidden values.
}

}  // namespace
}  // namespace warmfuse::test
