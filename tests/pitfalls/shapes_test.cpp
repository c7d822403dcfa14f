// Empty, ragged and huge shapes, and memory that is reused too soon.

#include <algorithm>
#include <string>
#include <vector>

#include "modes.h"

namespace warmfuse::test {
namespace {

using Shapes = EachMode;

TEST_P(Shapes, AMatmulOverNothingGivesItsBias) {
  const auto f = function([](const Tensor& x, const Tensor& w, const Tensor& b) { return matmul(x, w) + b; });
  const Tensor bias = tensor<float>({1, 2, 3}).requires_grad_();
  expect_values(f(clone(ones({2, 4})), clone(ones({4, 3})), bias), {5, 6, 7, 5, 6, 7});

  const Tensor w = ones({0, 3}).requires_grad_();
  const Tensor y = f(ones({2, 0}), w, bias);
  sum(y).backward();
  expect_values(y, {1, 2, 3, 1, 2, 3});
  expect_values(bias.grad(), {2, 2, 2});
  expect_close(w.grad(), zeros({0, 3}));
}

TEST_P(Shapes, AnEmptyTensorSumsToZeroAndHasNoMeanOrMaximum) {
  const Tensor empty = tensor(std::vector<float>());
  expect_values(function([](const Tensor& x) { return sum(x); })(empty), {0});
  expect_values(function([](const Tensor& x) { return mean(x); })(empty), {not_a_number});
  expect_error([&] { function([](const Tensor& x) { return max(x); })(empty); }, "max: ");
}

TEST_P(Shapes, LanesPastTheEndCountForNothing) {
  const auto least = function([](const Tensor& x) { return min(x); });
  const auto count = function([](const Tensor& x) { return sum(exp(x)); });
  using enum DType;
  for (const DType dtype : {UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64}) {
    for (int n = 1; n <= 70; ++n) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " " + std::to_string(n));
      // Zeros lie on both sides, and would change either result.
      const Tensor rising = pad(arange(5, n + 5), {1, 64}).to(dtype);
      expect_values(least(rising.slice(0, 1, n + 1)), {5});
      expect_values(count(clone(zeros({n + 64}, dtype)).slice(0, 0, n)), {static_cast<double>(n)});
    }
  }
}

TEST_P(Shapes, LanesPastTheEndAreNotWritten) {
  using enum DType;
  for (const DType dtype : {UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64}) {
    const Tensor target = runtime::make_state({140}, dtype, 9);
    const auto f = function([&](const Tensor& x) { target.assign_slice_(0, 1, x.numel() + 1, x + x); });
    for (int n = 1; n <= 70; ++n) {
      std::vector<double> expected(140, 9);
      std::fill_n(expected.begin() + 1, n, 2);
      f(clone(ones({n}, dtype)));
      expect_values(target, expected);
    }
  }
}

TEST_P(Shapes, PositionsPastTwoToTheThirtyFirstAreRightOnCpu) {
  const auto f = function([](const Tensor& a, const Tensor& b) { return a + b; });
  const auto expect_sums = [&](std::int64_t rows, std::int64_t columns) {
    const Tensor down = (arange(rows) % 101 + 1).to(DType::UInt8);
    const Tensor across = (arange(columns) % 103).to(DType::UInt8);
    const Tensor y = f(down.unsqueeze(1), across.unsqueeze(0));
    for (const std::int64_t row : {std::int64_t{0}, rows / 2, rows - 2, rows - 1})
      expect_close(y[row], across + down[row]);
    expect_close(clone(y.select(1, -1)), down + across[-1]);
  };
  expect_sums(3, 128);
  expect_sums(65537, 32768);
  clear_core_cache();
}

TEST_P(Shapes, ResultsOutliveLaterCalls) {
  const auto f = function([](const Tensor& x) { return sum(x); });
  Tensors results;
  for (const float value : {1.0F, 2.0F, 3.0F}) results.push_back(f(tensor({value, value})));
  expect_values(stack(results), {2, 4, 6});
}

TEST_P(Shapes, BackwardSeesAnInputAsItWasBeforeAnOverwrite) {
  const auto f = function([](const Tensor& x, const Tensor& w) { return matmul(x, w); });
  for (int round = 0; round < 2; ++round) {
    const Tensor x = tensor<float>({1, 2}, {1, 2});
    const Tensor w = tensor<float>({3, 4}, {2, 1}).requires_grad_();
    const Tensor y = f(x, w);
    x.fill_(100);
    y.backward();
    expect_values(w.grad(), {1, 2});
  }
}

TEST_P(Shapes, ABiasIsAddedAlongItsOwnAxis) {
  const auto f = function([](const Tensor& a, const Tensor& b, const Tensor& c) { return matmul(a, b) + c; });
  const Tensor b = tensor<float>({1, 2, 3, 4}, {2, 2});
  expect_values(f(eye(2), b, tensor<float>({10, 20}, {2, 1})), {11, 12, 23, 24});
  expect_values(f(eye(2), b, tensor<float>({10, 20})), {11, 22, 13, 24});

  constexpr std::int64_t size = 128;
  const Tensor large = arange(size * size, DType::Float32).reshape({size, size});
  const Tensor bias = arange(size, DType::Float32) * 10;
  std::vector<double> by_row;
  std::vector<double> by_column;
  for (std::int64_t i = 0; i < size * size; ++i) {
    const std::int64_t row = i / size;
    by_row.push_back(static_cast<double>(i + (10 * row)));
    by_column.push_back(static_cast<double>(i + (10 * (i % size))));
  }
  expect_values(f(eye(size), large, bias.unsqueeze(1)), by_row, 0);
  expect_values(f(eye(size), large, bias), by_column, 0);
}

INSTANTIATE_TEST_SUITE_P(Each, Shapes, all_modes(), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace warmfuse::test
