// What is too large is an error, after which work goes on.

#include "child_process.h"
#include "modes.h"
#include "process_memory.h"
#include "runtime/record/recorder.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

using Limits = EachMode;

constexpr std::int64_t two_to(int power) { return std::int64_t{1} << power; }

TEST_P(Limits, ATensorHasAtMostEightDimensions) {
  const Tensor x = ones(Shape::filled(max_rank, 2));
  expect_error([&] { function([](const Tensor& y) { return y.unsqueeze(0); })(x); }, "the most is 8");
  expect_error([&] { function([](const Tensor& y) { return stack({y, y}); })(x); }, "the most is 8");
  expect_values(function([](const Tensor& y) { return sum(matmul(y, y.transpose(0, 7))); })(x), {512});
}

TEST_P(Limits, AShapeThatCannotBeCountedIsRefusedByItsOp) {
  const Tensor column = ones({1, 1}).expand({two_to(40), 1});
  expect_error([&] { function([](const Tensor& x) { return x + x.t(); })(column); }, "too many elements");
  expect_error([&] { function([](const Tensor& x) { return matmul(x, x.t()); })(column); }, "too many elements");
  expect_error([&] { function([](const Tensor& x) { return repeat(x, {1, two_to(40)}); })(column); },
               "too many elements");
}

TEST_P(Limits, AValueThatCannotBeStoredIsAnError) {
  const Tensor one = tensor({1.0});
  expect_error([&] { function([](const Tensor& x) { return x + x; })(one.expand({two_to(57)})); }, "out of memory");
  // The sizes of so many temporaries would add up to 0.
  const auto f = function([](const Tensor& x) {
    Tensors sums = {cumsum(x, 0)};
    while (sums.size() < 16) sums.push_back(cumsum(sums.back(), 0));
    Tensor total = x;
    for (const Tensor& each : sums) total = total + each;
    return sum(total);
  });
  expect_error([&] { f(one.expand({two_to(57) - 40})); }, "out of memory");
  expect_values(f(one), {17});
}

TEST_P(Limits, AStepThatRunsOutOfMemoryChangesNothingAndSmallerOnesGoOn) {
  if (is_sanitized) GTEST_SKIP() << "a sanitizer cannot run with little address space";
  EXPECT_TRUE(passes_in_child([] {
    const nn::Linear up(2, 4096);
    optim::SGD optimizer(up.parameters(), {.lr = 0.125});
    const auto step = function([&](const Tensor& x) {
      optimizer.zero_grad();
      const Tensor hidden = up(x);
      sum(cumsum(hidden, 0)).backward();
      optimizer.step();
    });
    step(ones({2, 2}));
    const Tensor before = up.bias.detach().clone();

    allow_only(512 << 20);
    for (const std::int64_t rows : {25'000, 100'000}) {  // Room for one of its values, and for none.
      expect_error([&] { step(ones({rows, 2})); }, "out of memory");
      expect_close(up.bias.detach(), before, 0);
    }
    step(ones({2, 2}));
    expect_close(up.bias.detach(), before - 0.375);
  }));
}

INSTANTIATE_TEST_SUITE_P(Each, Limits, all_modes(), ::testing::PrintToStringParamName());

TEST(TooLarge, AFileThatRunsOutOfMemoryIsNamed) {
  if (is_sanitized) GTEST_SKIP() << "a sanitizer cannot run with little address space";
  const TemporaryFolder folder;
  save_safetensors(folder / "large", {.tensors = {{"t", zeros({1}).expand({16 << 20})}}});
  save_safetensors(folder / "small", {.tensors = {{"t", tensor({7})}}});
  clear_core_cache();
  EXPECT_TRUE(passes_in_child([&] {
    allow_only(16 << 20);
    expect_error([&] { load_safetensors(folder / "large"); }, "large: out of memory");
    expect_values(load_safetensors(folder / "small").at("t"), {7});
  }));
}

TEST(TooLarge, ARecordingThatNeverEndsIsStoppedAndDropped) {
  const Tensor count = runtime::make_state({}, DType::Float32, 0);
  const auto f = jit("endless", [&](bool returns) {
    count.add_(1);
    // As many nodes as a loop of ops would leave, but sooner.
    runtime::builder().program.nodes.resize(runtime::max_recorded_nodes + (returns ? 1 : -10));
    if (returns) return;
    while (true) count.add_(1);
  });
  for (const bool returns : {false, true}) {
    expect_error([&] { f(returns); }, "endless: more than 4194304 primitive ops were recorded");
  }
  expect_values(count.add_(1), {1});
}

}  // namespace
}  // namespace warmfuse::test
