// The ops that are composed of many primitives, where a comparison with PyTorch on ordinary values shows too little.

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

Tensor reals(const std::vector<double>& values) { return tensor(values); }

/// The gradient of the sum of `function`.
Tensor slope_of(const std::function<Tensor(const Tensor&)>& function, const std::vector<double>& at) {
  const Tensor x = reals(at).requires_grad_();
  return grad(function(x).sum(), x);
}

/// Holds each element to a relative error of its own.
void expect_each_near(const Tensor& actual, const std::vector<double>& at, double (*function)(double), double error) {
  const std::vector<double> values = actual.to_vector<double>();
  for (std::size_t i = 0; i < at.size(); ++i) {
    const double expected = function(at[i]);
    if (values[i] == expected || (std::isnan(values[i]) && std::isnan(expected))) continue;
    EXPECT_NEAR(values[i] / expected, 1, error) << "at " << at[i];
  }
}

TEST(Einsum, AContractionIsOneMatmulOnCpu) {
  const auto scores = jit([](const Tensor& q, const Tensor& k) { return einsum("bihd,bjhd->bhij", {q, k}); });
  const Tensor q = randn({2, 24, 3, 16});
  const Tensor k = randn({2, 32, 3, 16});
  expect_close(scores(q, k), matmul(q.permute({0, 2, 1, 3}), k.permute({0, 2, 3, 1})));
  EXPECT_EQ(scores.stats().matmul_launches, 1);
  EXPECT_EQ(scores.stats().launches, 1);
}

TEST(Einsum, MultipliesFirstWhatShrinksMostOnCpu) {
  // From the left, the first product would have 2^40 elements.
  const Tensor column = ones({1 << 20, 1});
  expect_values(einsum("ia,ja,j->i", {column, column, column.view({-1})}).max(), {1 << 20});
}

TEST(Einsum, NamesWhatIsWrongWithAnEquation) {
  const Tensor x = ones({2, 3});
  expect_error([&] { einsum("ij,jk", {x}); }, "is for 2 operands, and there are 1");
  expect_error([&] { einsum("ij,jk", {x, x}); }, "dimension 0 of operand 1, which is [2, 3], must have the size 3");
  expect_error([&] { einsum("ijk", {x}); }, R"("ijk" does not fit operand 0)");
  expect_error([&] { einsum("ii", {x}); }, "the sizes 2 and 3");
  expect_error([&] { einsum("ij->k", {x}); }, "be in an operand");
  expect_error([&] { einsum("ij->ii", {x}); }, "must come once");
  expect_error([&] { einsum("i..j", {x}); }, "only the letters");
  expect_error([&] { einsum("i\nj", {x}); }, R"("i\x0aj" may hold)");
  const Tensor five = ones({1, 1, 1, 1, 1});
  expect_error([&] { einsum("abcde,fghij", {five, five}); }, "einsum: an operand or the result has more than 8");
  const Tensor six = five.unsqueeze(0);
  expect_error([&] { einsum("zabcde,zafghi,zbfjkl,zcgjmn,zdhkmo,zeilno->z", Tensors(6, six)); }, "einsum: a product");
}

TEST(Products, HaveTheRightDerivativesAtZeros) {
  const auto all_of = [](const Tensor& x) { return x.prod(); };
  expect_values(slope_of(all_of, {2, 0, 3}), {0, 6, 0});
  expect_values(slope_of(all_of, {0, 5, 0}), {0, 0, 0});
  expect_values(slope_of([](const Tensor& x) { return x.cumprod(0); }, {2, 0, 3, 0, 5}), {1, 8, 0, 0, 0});
  expect_values(slope_of([](const Tensor& x) { return grad(x.prod(), x, {.create_graph = true}); }, {0, 5, 0}),
                {5, 0, 5});
}

TEST(Products, RunOverAnyLengthOnCpu) {
  for (const std::int64_t length : {0, 1, 2, 3, 6, 7, 21}) {
    std::vector<std::int64_t> factorials;
    for (std::int64_t n = 1; n < length; ++n) factorials.push_back(n == 1 ? 1 : n * factorials.back());
    const Tensor factors = arange(length).slice(0, 1);
    EXPECT_EQ(factors.cumprod(0).to_vector<std::int64_t>(), factorials);
    EXPECT_EQ(factors.prod().item<std::int64_t>(), factorials.empty() ? 1 : factorials.back());
  }
}

TEST(Scatter, KeepsTheLastValueWhateverItReplaces) {
  const Tensor x = tensor({inf, not_a_number, 3.0F, -0.0F});
  const Tensor result = x.scatter(0, tensor({1, 0, 1, 2}), tensor({not_a_number, 5.0F, 7.0F, -0.0F}));
  expect_values(result, {5, 7, 0, 0});
  expect_values(signbit(result), {0, 0, 1, 1});
}

TEST(Scatter, ExtremesShareTheirGradientAmongTies) {
  const auto greatest = [](const Tensor& source) {
    return scatter_reduce(reals({4, 9, 1}), 0, tensor({0, 1, 0, 0}), source, ScatterReduction::Amax, false);
  };
  expect_values(greatest(reals({4, -2, 4, 3})), {4, -2, 1});
  expect_values(slope_of(greatest, {4, -2, 4, 3}), {0.5, 1, 0.5, 0});
}

TEST(Scatter, ABadIndexChangesNothingOnCpu) {
  const Tensor x = zeros({3});
  expect_error([&] { x.scatter_(0, tensor({0, 3}), 1); }, "scatter: index 3 is out of range for size 3");
  expect_error([&] { x.index_put_({tensor({0, -4})}, ones({})); }, "index_put: index -4 is out of range");
  expect_error([&] { x.masked_scatter_(x == 0, ones({2})); }, "the source has fewer elements");
  expect_values(x, {0, 0, 0});
}

TEST(Diagonal, IsAViewThatTakesWrites) {
  const Tensor x = zeros({2, 3});
  x.t().diagonal(-1).add_(tensor({1.0F, 2.0F}));
  expect_values(x, {0, 1, 0, 0, 0, 2});
  expect_error([&] { x.unfold(1, 2, 1).zero_(); }, "windows from unfold, which are a copy");
}

TEST(SpecialFunctions, AgreeWithTheCLibraryOverTheirWholeRangeOnCpu) {
  std::vector<double> at = {0, 1, -1, 2, inf, -inf, not_a_number, 1 - 0x1p-24, 1 + 0x1p-23};
  for (int power = -60; power < 60; ++power) {
    for (const double sign : {-1, 1})
      at.push_back(static_cast<float>(sign * std::pow(1.37, power * std::abs(power) / 14.0)));
  }
  const std::initializer_list<std::pair<Tensor (*)(const Tensor&), double (*)(double)>> functions = {
      {asin, std::asin},   {acos, std::acos},   {atan, std::atan},
      {asinh, std::asinh}, {acosh, std::acosh}, {atanh, std::atanh}};
  for (const auto& [ours, theirs] : functions) {
    expect_each_near(ours(reals(at)), at, theirs, 2e-15);
    expect_each_near(ours(reals(at).to(DType::Float32)), at, theirs, 1e-6);
  }
  expect_each_near(sinh(reals(at)), at, std::sinh, 2e-15);
  expect_each_near(cosh(reals(at)), at, std::cosh, 2e-15);
  expect_each_near(erfc(reals(at)), at, std::erfc, 1e-12);
  expect_each_near(lgamma(reals(at).slice(0, 9)), {at.begin() + 9, at.end()}, std::lgamma, 1e-11);
  const std::vector<double> floats = {-3, 0, 0.5, 0.9375, 1, 1.25, 2.5, 3.5, 6.0625, 8.75};
  expect_each_near(erfc(reals(floats).to(DType::Float32)), floats, std::erfc, 1e-6);
  const Tensor shares = reals({1e-30, 1e-4, 0.3, -0.5, 0.85, 0.999, 1 - 0x1p-24}).to(DType::Float32);
  expect_each_near(
      erfinv(shares), erfinv(shares.to(DType::Float64)).to_vector<double>(), [](double x) { return x; }, 5e-7);
  const std::vector<double> tails = {0, 1e-300, 1e-9, 0.3, -1, 2, 3.5};
  expect_each_near(erfinv(erf(reals(tails))), tails, [](double x) { return x; }, 1e-10);
  expect_values(erfinv(reals({1, -1, 1.5})), {inf, -inf, not_a_number});
}

TEST(SpecialFunctions, AnAngleHasTheSignsOfItsZerosAndInfinities) {
  const std::vector<double> edges = {0.0, -0.0, 1, -1, inf, -inf};
  std::vector<double> angles;
  for (const double y : edges) {
    for (const double x : edges) angles.push_back(std::atan2(y, x));
  }
  const Tensor found = atan2(reals(edges).unsqueeze(1), reals(edges)).flatten();
  expect_values(found, angles, 1e-15);
  expect_close(signbit(found), signbit(reals(angles)));
}

TEST(SpecialFunctions, HaveTheirSlopesWhereBranchesMeetOnCpu) {
  for (const auto function : {&asin, &atan, &sinh, &asinh, &atanh}) expect_values(slope_of(function, {0}), {1});
  expect_values(slope_of(&erfinv, {0}), {std::sqrt(std::numbers::pi) / 2});
  expect_values(slope_of(&acos, {-1, 0, 1}), {-inf, -1, -inf});
  expect_values(slope_of(&sinc, {0}), {0});
  expect_values(slope_of(&lgamma, {1}), {-std::numbers::egamma});
}

TEST(Variance, HoldsWhereTheSquaresOfFloat32DoNotOnCpu) {
  expect_values(tensor({3e38F, 1e38F, 2e38F}).std(), {1e38});
  expect_values(tensor({-1.5e19F, 1.5e19F}).repeat({50}).var({}, 0), {2.25e38});
}

TEST(Generators, LeaveTheProcessAloneAndGoOnInAReplay) {
  manual_seed(7);
  const Tensors expected = {rand({5}), rand({5}), rand({5})};
  const RandomState before = get_rng_state();
  const Generator own(7);
  const auto draw = jit(
      [&] {
        const GeneratorScope scope(own);
        return rand({5});
      },
      {.capture = Capture::Once});
  expect_close(Tensors{draw(), draw(), draw()}, expected, 0);
  EXPECT_EQ(draw.stats().replays, 2);
  EXPECT_EQ(get_rng_state(), before);
}

TEST(Generators, ACaptureKnowsWhichWasInScope) {
  const auto draw = jit([] { return rand({5}); }, {.capture = Capture::Once});
  const auto first_of = [&](std::uint64_t seed) {
    const GeneratorScope scope{Generator(seed)};
    return draw();
  };
  const Tensor first = first_of(1);
  EXPECT_FALSE(equal(first_of(2), first));
  EXPECT_TRUE(equal(first_of(1), first));
}

TEST(Distributions, DrawAtTheirOwnProbabilitiesOnCpu) {
  manual_seed(3);
  const distributions::Categorical choice({.logits = tensor({1.0F, 0.0F, 3.0F, 4.0F, 4.0F, 0.0F}, {2, 3}).log()});
  const Tensor shares = one_hot(choice.sample({20'000}), 3).to(DType::Float32).mean(0);
  expect_values(shares, {0.25, 0, 0.75, 0.5, 0.5, 0}, 0.02);
  EXPECT_EQ(count_nonzero(shares).item<std::int64_t>(), 4);
  expect_values(distributions::Bernoulli({.probs = tensor({0.2F, 1.0F})}).sample({20'000}).mean(0), {0.2, 1}, 0.015);
  expect_values(zeros({20'000}).exponential_(4).mean(), {0.25}, 0.03);

  const Tensor scale = full({}, 3.0).requires_grad_();
  const distributions::Normal bell(2, scale);
  EXPECT_FALSE(bell.sample().requires_grad());
  const Tensor drawn = bell.rsample({20'000});
  expect_values(stack({drawn.mean(), drawn.std()}), {2, 3}, 0.03);
  expect_values(grad(drawn.std(), scale), {1}, 0.03);
}

TEST(Distributions, RefuseWhatIsOutOfRangeOnCpu) {
  expect_error([] { distributions::Normal(0, -1); }, "scale is not positive");
  expect_error([] { distributions::Categorical({.probs = zeros({3})}); }, "probs are negative, NaN or all 0");
  expect_error([] { distributions::Categorical({}, true); }, "give either probs or logits");
  expect_error([] { distributions::Bernoulli({.logits = zeros({})}).log_prob(full({}, 0.5)); }, "neither 0 nor 1");
}

TEST(Methods, ChainAsInPyTorch) {
  const Tensor x = tensor({1.0F, -2.0F, 3.0F, 0.0F}, {2, 2});
  expect_values(x.matmul(x.t()).abs().clamp_max(8).max(1).values, {5, 8});
  expect_values(x.index({Tensor(), tensor({-1})}).type_as(x.gt(0)), {1, 0});
  expect_close(x.new_full({2}, 3).expand_as(x), full({2, 2}, 3.0));
}

}  // namespace
}  // namespace warmfuse::test
