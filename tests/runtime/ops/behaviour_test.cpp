// What a table of PyTorch's answers cannot show: distributions, writes in place, text, and reuse of kernels.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <sstream>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

constexpr std::int64_t draws = 100'000;

/// Expects the mean of independent samples within five standard errors of `expected`.
void expect_mean(const Tensor& samples, double expected, double variance) {
  const double error = std::sqrt(variance / static_cast<double>(samples.numel()));
  EXPECT_NEAR(samples.to(DType::Float64).mean().item<double>(), expected, 5 * error);
}

void expect_share(const Tensor& flags, double share) { expect_mean(flags, share, share * (1 - share)); }

TEST(Logarithms, AreWholeAtPowersOfTheirBaseOnCpu) {
  for (const DType dtype : {DType::Float32, DType::Float64}) {
    const Tensor exponents = arange(-126, 128, 1, dtype);
    expect_close(log2(exp2(exponents)), exponents, 0);
    expect_close(log10(tensor({1e-9, 1e-3, 1e3, 1e6, 1e9, 1e15, 1e19}).to(dtype)),
                 tensor({-9, -3, 3, 6, 9, 15, 19}).to(dtype), 0);
  }
}

TEST(Random, UniformValuesFillTheHalfOpenUnitInterval) {
  manual_seed(1);
  for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64}) {
    const Tensor u = rand({draws}, dtype);
    EXPECT_EQ(u.dtype(), dtype);
    EXPECT_GE(min(u).item<double>(), 0);
    EXPECT_LT(max(u).item<double>(), 1);
    expect_share(u < 0.25, 0.25);
    expect_share(u < 0.875, 0.875);
  }
}

TEST(Random, NormalValuesHaveNormalMomentsAndTails) {
  manual_seed(2);
  for (const DType dtype : {DType::Float32, DType::Float64}) {
    const Tensor z = randn({draws}, dtype);
    expect_mean(z, 0, 1);
    expect_mean(z * z, 1, 2);
    expect_share(z > 2, 0.02275);
  }
}

TEST(Random, IntegersCoverSmallAndHugeRangesEvenly) {
  manual_seed(3);
  const Tensor small = randint(-2, 3, {draws}, DType::Int32);
  for (int value = -3; value <= 3; ++value) expect_share(small == value, std::abs(value) < 3 ? 0.2 : 0);
  const Tensor wide = randint(std::int64_t{1} << 62, {draws});
  expect_share(wide < (std::int64_t{1} << 60), 0.25);
  expect_share(wide % 2 == 1, 0.5);
}

TEST(Random, RandpermShufflesEachNumberOnce) {
  manual_seed(4);
  const Tensor order = randperm(1000);
  EXPECT_FALSE(equal(order, arange(1000)));
  EXPECT_TRUE(equal(sort(order).values, arange(1000)));
}

TEST(Random, BernoulliFollowsEachProbability) {
  manual_seed(5);
  const Tensor outcomes = bernoulli(tensor({0.0F, 0.3F, 1.0F}, {3, 1}).expand({3, draws}));
  expect_share(outcomes[0], 0);
  expect_share(outcomes[1], 0.3);
  expect_share(outcomes[2], 1);
}

TEST(Random, MultinomialFollowsTheWeights) {
  manual_seed(6);
  const Tensor weights = tensor({0.0F, 1.0F, 0.0F, 3.0F, 4.0F, 0.0F});
  const Tensor repeated = multinomial(weights, draws, true);
  const Tensor pairs = multinomial(weights.expand({draws, 6}), 2);
  ASSERT_EQ(pairs.shape(), (Shape{draws, 2}));
  for (int i = 0; i < 6; ++i) {
    expect_share(repeated == i, weights[i].item<double>() / 8);
    expect_share(pairs.select(1, 0) == i, weights[i].item<double>() / 8);
  }
  expect_share(pairs.select(1, 0) == pairs.select(1, 1), 0);
  expect_share(pairs.select(1, 1) == 1, 3.0 / 8 / 5 + 4.0 / 8 / 4);
}

TEST(Dropout, BothModesScaleAsDocumented) {
  const Tensor x = full({draws}, 2.0);
  manual_seed(7);
  const Tensor upscaled = dropout(x, 0.75);
  manual_seed(7);
  const Tensor masked = dropout(x, 0.75, true, DropoutMode::DownscaleInInfer);
  expect_share(upscaled == 8, 0.25);
  expect_close(masked, where(upscaled == 0, 0, x), 0);
  expect_close(dropout(x, 0.75, false), x, 0);
  expect_close(dropout(x, 0.75, false, DropoutMode::DownscaleInInfer), x / 4, 0);
}

TEST(Dropout, RatesZeroAndOneKeepAllAndNothing) {
  const Tensor x = tensor({2.0F, 4.0F}).requires_grad_();
  expect_values(dropout(x, 0), {2, 4});
  const Tensor nothing = dropout(x, 1);
  expect_values(nothing, {0, 0});
  expect_values(grad(nothing.sum(), x), {0, 0});
}

TEST(Dropout, AttentionDropsWeightsAfterTheSoftmax) {
  manual_seed(8);
  const Tensor weights = scaled_dot_product_attention(zeros({draws / 4, 1}), zeros({4, 1}), eye(4), {.dropout_p = 0.5});
  expect_share(weights == 0.5, 0.5);
  expect_share((weights == 0) | (weights == 0.5), 1);
}

TEST(InPlace, UpdatesReachEveryHandleAndView) {
  const Tensor x = tensor({1.0F, 2.0F, 3.0F});
  const Tensors handles = {x};
  const Tensor view = x.slice(0, 1);
  x.add_(1).mul_(tensor({1.0, 2.0, 3.0})).sub_(x[0]).div_(2);
  EXPECT_EQ(x.dtype(), DType::Float32);
  expect_values(handles[0], {0, 2, 5});
  expect_values(view, {2, 5});
  x += 1;
  x *= 4;
  x -= 2;
  x /= 2;
  expect_values(handles[0], {1, 5, 11});
}

TEST(InPlace, CopyConvertsAndBroadcasts) {
  const Tensor x = zeros({2, 2}, DType::Int32);
  expect_values(x.copy_(tensor({1.5F, -2.5F})), {1, -2, 1, -2});
  expect_values(x.fill_(7), {7, 7, 7, 7});
  expect_values(x.zero_(), {0, 0, 0, 0});
}

TEST(InPlace, SliceAssignmentPassesGradientsToBothSides) {
  const Tensor base = ones({2, 3}).requires_grad_();
  const Tensor value = tensor({5.0F}).requires_grad_();
  const Tensor x = base * 2;
  x.assign_slice_(1, 1, -1, value).assign_slice_(0, 1, to_end, 9);
  expect_values(x, {2, 5, 2, 9, 9, 9});
  x.sum().backward();
  expect_values(base.grad(), {2, 0, 2, 0, 0, 0});
  expect_values(value.grad(), {1});
}

TEST(Ranges, OfIntegersTruncateTheirBounds) {
  expect_values(arange(1.1, 5.2, 1.9, DType::Int64), {1, 2, 3});
  expect_values(linspace(4.3, -3, 7, DType::Int32), {4, 2, 1, 0, 0, -1, -3});
}

TEST(Reductions, TiesShareTheGradientEvenlyOverDimensionsThatAreApart) {
  const Tensor x = tensor({1.0F, 1.0F, 5.0F, 0.0F, 1.0F, 0.0F, 0.0F, 0.0F}, {2, 2, 2}).requires_grad_();
  const Tensor largest = amax(x, {0, 2});
  expect_values(largest, {1, 5});
  expect_values(grad(largest.sum() * 3, x), {1, 1, 3, 0, 1, 0, 0, 0});
}

TEST(Reductions, ANegativeNormIsFlatWhereAnElementIsZero) {
  const Tensor x = tensor({0.0F, 1.0F, 2.0F}).requires_grad_();
  expect_values(norm(x, -0.5), {0});
  expect_values(grad(norm(x, -0.5), x), {0, 0, 0});
}

TEST(Comparing, EqualAndAllcloseReadOneAnswer) {
  const Tensor x = tensor({1.0F, inf});
  EXPECT_TRUE(equal(x, x.clone()));
  EXPECT_FALSE(equal(x, x.unsqueeze(0)));
  EXPECT_TRUE(allclose(x, x + 1e-6));
  EXPECT_FALSE(allclose(x, x + 1e-4));
}

TEST(Printing, ShowsDtypeShapeAndTheFirstValues) {
  EXPECT_EQ(to_string(tensor({0.1F, -inf}, {2, 1})), "f32[2, 1] {0.1, -inf}");
  EXPECT_EQ(to_string(tensor({true, false})), "bool[2] {true, false}");
  EXPECT_EQ(to_string(zeros({0}, DType::UInt8)), "u8[0] {}");
  EXPECT_EQ(to_string(Tensor()), "undefined");
  std::ostringstream stream;
  stream << arange(30).expand({1'000'000'000, 1'000, 30});
  EXPECT_TRUE(stream.str().starts_with("i64[1000000000, 1000, 30] {0, 1, 2, ")) << stream.str();
  EXPECT_TRUE(stream.str().ends_with(", 28, 29, 0, 1, ...}")) << stream.str();
}

TEST(Kernels, NewSizesAndNumbersNeedNoNewOnesOnCpu) {
  const auto f = jit([](const Tensor& x, const Tensor& labels, double number) {
    const Tensor normal = layer_norm(dropout(clamp(x, -number, 1), number), {x.size(1)}, {}, {}, number);
    const Tensor mixed = scaled_dot_product_attention(normal, normal, normal, {.is_causal = true});
    const Tensor loss = cross_entropy(leaky_relu(mixed, number), labels, {.label_smoothing = number}) + var(x);
    return Tensors{grad(loss, x), argmax(x, 1)};
  });
  const auto kernels_after = [&](std::int64_t rows, std::int64_t columns, double number) {
    f(randn({rows, columns}).requires_grad_(), randint(columns, {rows}), number);
    return f.stats().kernels_compiled + f.stats().kernels_loaded;
  };
  const std::int64_t first = kernels_after(40, 50, 0.1);
  EXPECT_EQ(kernels_after(43, 55, 0.3), first);
}

}  // namespace
}  // namespace warmfuse::test
