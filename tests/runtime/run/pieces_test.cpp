// Functions whose programs never repeat, and so are put together from the cores of their pieces.

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

/// A decoder that reads either the right token or its own guess, as the bits of `coins` say.
struct CoinDecoder {
  Tensor table = randn({6, 8}).requires_grad_();
  Tensor weight = (0.3 * randn({8, 8})).requires_grad_();
  optim::Adam optimizer{Tensors{table, weight}};

  Tensor step(const Tensor& tokens, unsigned coins) {
    optimizer.zero_grad();
    Tensor h = zeros({4, 8});
    Tensor read = select(tokens, 1, 0);
    Tensor loss = zeros({});
    for (int t = 1; t < tokens.size(1); ++t) {
      h = tanh(dropout(embedding(read, table), 0.2) + t * 0.1 * matmul(h, weight));
      const Tensor logits = linear(h, table);
      loss = loss + mean(square(logits));
      read = (coins >> t & 1U) != 0 ? select(tokens, 1, t) : argmax(logits, 1);
    }
    loss.backward();
    optimizer.step();
    return loss.detach();
  }
};

auto compiled_step(CoinDecoder& decoder) {
  return jit([&](const Tensor& tokens, unsigned coins) { return decoder.step(tokens, coins); });
}

unsigned coins_of(int step) { return 0x9E3779B9U * static_cast<unsigned>(step + 1) >> 8; }

TEST(Pieces, TrainAsTheOracleDoesOnCpu) {
  const auto train = [] {
    manual_seed(5);
    CoinDecoder decoder;
    auto step = compiled_step(decoder);
    Tensors results;
    // The last programs come back, and are built whole.
    for (int i = 0; i < 14; ++i) results.push_back(step(randint(0, 6, {4, 12}), coins_of(i < 10 ? i : 9)));
    results.push_back(decoder.table.detach());
    results.push_back(decoder.weight.detach());
    return results;
  };
  expect_close(train(), by_oracle(train), 1e-4);
}

TEST(Pieces, ServeNewProgramsUntilOneComesBackOnCpu) {
  CoinDecoder decoder;
  auto step = compiled_step(decoder);
  const Tensor tokens = randint(0, 6, {4, 12});
  const auto new_cores = [&](int number) {
    const std::int64_t before = core_cache_info().cores;
    step(tokens, coins_of(number));
    return core_cache_info().cores - before;
  };
  clear_core_cache();
  EXPECT_EQ(new_cores(0) + new_cores(1), 2);
  EXPECT_GT(new_cores(2), 5);
  for (int i = 3; i < 30; ++i) new_cores(i);
  const Stats warm = step.stats();
  EXPECT_EQ(new_cores(30), 1);
  EXPECT_EQ(step.stats().kernels_compiled + step.stats().kernels_loaded, warm.kernels_compiled + warm.kernels_loaded);

  const auto builds = [&] {
    const double before = step.stats().build_ms;
    new_cores(30);
    return step.stats().build_ms != before;
  };
  EXPECT_EQ((std::vector{builds(), builds(), builds()}), (std::vector{false, true, false}));
  EXPECT_EQ(step.stats().hits, warm.hits + 3);
  EXPECT_EQ(step.stats().misses, warm.misses + 1);
}

TEST(Pieces, ChangeNothingIfAnIndexIsBadOnCpu) {
  CoinDecoder decoder;
  auto step = compiled_step(decoder);
  const Tensor tokens = randint(0, 6, {4, 12});
  for (int i = 0; i < 5; ++i) step(tokens, coins_of(i));
  const Tensor before = decoder.table.detach().clone();
  select(tokens, 1, 10).fill_(6);
  expect_error([&] { step(tokens, coins_of(5) | 1U << 10); }, "embedding: index 6 is out of range for size 6");
  expect_close(decoder.table.detach(), before, 0);
}

TEST(Pieces, ReturnTheOldValueOfWhatTheyUpdateOnCpu) {
  const auto run = [] {
    const Tensor state = (arange(16.0).reshape({4, 4}) / 16).requires_grad_();
    const auto body = [&](int length, bool folds) {
      const GradMode off(false);
      const Tensor old = folds ? -(-t(state)) : clone(t(state));
      Tensor h = state;
      for (int i = 0; i < length; ++i) h = cos(0.1 * matmul(h, state));
      state.copy_(0.5 * (h + old));
      return Tensors{old, h};
    };
    auto step = jit(body, {.disable_passes = {"roll_loops"}});
    Tensors results;
    for (int length = 70; length < 78; ++length) {
      for (const Tensor& result : step(length, length % 2 == 0)) results.push_back(result);
    }
    return results;
  };
  expect_close(run(), by_oracle(run));
}

TEST(Pieces, ServeFeedForwardBlocksButNoCheckpointOnCpu) {
  const Tensor up = (0.3 * randn({4, 16})).requires_grad_();
  const Tensor down = (0.3 * randn({16, 4})).requires_grad_();
  const auto cores_of_third_program = [&](bool checkpoints) {
    auto step = jit([&](int depth) {
      Tensor h = ones({2, 4});
      const std::function<Tensor()> block = [&] { return matmul(tanh(matmul(h, up)), down); };
      for (int i = 0; i < depth; ++i) h = checkpoints ? checkpoint(block) : block();
      return grad(sum(h), {up, down});
    });
    step(20), step(21);
    const Tensors expected = by_oracle(step, 22);
    clear_core_cache();
    const Tensors grads = step(22);
    const std::int64_t cores = core_cache_info().cores;
    expect_close(grads, expected, 1e-4);
    return cores;
  };
  EXPECT_GT(cores_of_third_program(false), 3);
  EXPECT_EQ(cores_of_third_program(true), 1);
}

TEST(Pieces, StopBuildingCoresForAFunctionThatMakesUpItsOpsOnCpu) {
  const auto body = [](const Tensor& x, std::uint64_t choices) {
    Tensor h = x;
    for (int i = 0; i < 700; ++i) {
      choices = choices * 6364136223846793005U + 1;
      h = i % 20 == 0 ? matmul(h, x) / (1 + abs(h)) : choices >> 63 != 0 ? -h : abs(h);
    }
    return h;
  };
  auto compiled = jit(body, {.disable_passes = {"fuse_loops"}});
  const Tensor x = eye(3);
  for (int call = 0; call < 8; ++call) compiled(x, call);
  const std::int64_t cores = core_cache_info().cores;
  const Tensor result = compiled(x, 8);
  EXPECT_LE(core_cache_info().cores, cores + 3);
  expect_close(result, by_oracle(body, x, 8));
}

}  // namespace
}  // namespace warmfuse::test
