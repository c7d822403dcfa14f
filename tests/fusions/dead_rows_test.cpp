#include <cstdlib>
#include <random>

#include "testing.h"
#include "warmfuse/warmfuse.h"

// The pass narrow_rows, seen from outside.
namespace warmfuse::test {
namespace {

/// Layers over the last dimension of `x`, a few of which mix the rows.
Tensor random_row_layers(std::mt19937& dice, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Tensors values = {x};
  for (int layer = 0; layer < 7; ++layer) {
    const Tensor h = values.back();
    const Tensor other = values[dice() % values.size()];
    const std::vector<std::function<Tensor()>> menu = {
        [&] { return gelu(linear(h, weight, bias)) + other; },
        [&] { return matmul(h, weight) * sigmoid(other); },
        [&] { return layer_norm(h + other, {h.size(2)}, bias); },
        [&] { return softmax(h.reshape({4, 9, 2, 3}), -1).flatten(2); },
        [&] { return dropout(h, 0.25); },
        [&] { return where(h > 0, h, amax(other, 2, true)) + arange(h.size(1)).unsqueeze(1); },
        [&] { return h - other.mean(1, true); },
        [&] { return h + flip(other, {0}); },
        [&] { return softmax(h.flatten(1), 1).reshape(h.shape()); },
        [&] { return tanh(matmul(h, matmul(other.flatten(0, 1).t(), h.flatten(0, 1)) / 100)); },
    };
    values.push_back(menu[dice() % (dice() % 2 == 0 ? 6 : menu.size())]());
  }
  return linear(values.back(), weight) + values[dice() % values.size()];
}

// WARMFUSE_TEST_PROGRAMS tries more.
TEST(DeadRows, RandomLayersAndChoicesMatchTheOracle) {
  const Tensor weight = (randn({6, 6}) / 2).to(DType::Float64);
  const Tensor bias = randn({6}).to(DType::Float64);
  const Tensor picks = tensor(std::vector<std::int64_t>{3, 0, 3, 1});
  const std::vector<std::function<Tensor(const Tensor&)>> choices = {
      [](const Tensor& y) { return y.select(1, -1); },
      [](const Tensor& y) { return y.slice(1, 1, 9, 3); },
      [](const Tensor& y) { return y.slice(0, 1, 3); },
      [](const Tensor& y) { return y.flatten(0, 1).slice(0, 5, 17); },
      [&](const Tensor& y) { return index_select(y, 1, picks); },
      [&](const Tensor& y) { return index_select(y.flatten(0, 1), 0, picks * 9); },
      [&](const Tensor& y) { return gather(y, 1, picks.reshape({4, 1, 1}).expand({4, 1, 6})); },
  };
  const char* const wanted = std::getenv("WARMFUSE_TEST_PROGRAMS");
  for (unsigned seed = 0; seed < (wanted != nullptr ? std::stoul(wanted) : 2 * choices.size()); ++seed) {
    SCOPED_TRACE(seed);
    const auto f = jit([&](const Tensor& x) {
      std::mt19937 dice(seed);
      return choices[seed % choices.size()](random_row_layers(dice, x, weight, bias)).clone();
    });
    expect_matches_oracle(f, randn({4, 9, 6}).to(DType::Float64));
  }
}

TEST(DeadRows, ANanInARowThatNothingReturnsStillReachesTheWeightsGradient) {
  const Tensor weight = randn({5, 4}).requires_grad_();
  const Tensor x = randn({3, 6, 4});
  x[1][4][2].fill_(not_a_number);
  const auto step = jit([&] {
    const Tensor first = tanh(linear(x, weight)).select(1, 0);
    return Tensors{first.detach(), grad({first.sum()}, {weight})[0]};
  });
  expect_matches_oracle(step);
  EXPECT_FALSE(any(isnan(step()[0])).item<bool>());
  EXPECT_TRUE(all(isnan(step()[1])).item<bool>());
}

}  // namespace
}  // namespace warmfuse::test
