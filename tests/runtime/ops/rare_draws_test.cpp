// Random ops at the least and the greatest number that the generator can give, which come once in 2^24 draws.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <utility>
#include <vector>

#include "ir/random.h"
#include "runtime/record/recorder.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

constexpr std::int64_t rare_length = 256;
constexpr float greatest_draw = 1 - 0x1p-24F;

/// A state from which the next random op meets `draw` among its first `rare_length` elements.
RandomState state_before(float draw) {
  while (true) {
    const RandomState state = get_rng_state();
    const std::uint64_t key = runtime::KeySource(0).next();
    for (std::uint64_t position = 0; position < rare_length; ++position) {
      if (ir::random_uniform(key, position) == draw) return state;
    }
  }
}

/// The least and the greatest of what `make` gives at the two draws.
std::pair<double, double> rare_range(const std::function<Tensor()>& make) {
  static const std::array states = {state_before(0), state_before(greatest_draw)};
  std::vector<double> values;
  for (const RandomState& state : states) {
    set_rng_state(state);
    for (const double value : make().to_vector<double>()) {
      EXPECT_TRUE(std::isfinite(value));
      values.push_back(value);
    }
  }
  return {std::ranges::min(values), std::ranges::max(values)};
}

class RareDraws : public ::testing::TestWithParam<DType> {
 protected:
  static double rounded(double value) { return full({}, value, GetParam()).item<double>(); }

  /// Of a weight whose fans are both 16.
  static std::pair<double, double> range_after(const std::function<void(const Tensor&)>& initialise) {
    return rare_range([&] {
      Tensor weight = zeros({16, 16}, GetParam());
      initialise(weight);
      return weight;
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, RareDraws,
                         ::testing::Values(DType::Float16, DType::BFloat16, DType::Float32, DType::Float64),
                         ::testing::PrintToStringParamName());

TEST_P(RareDraws, UniformValuesNeverReachTheUpperBound) {
  const auto [least, greatest] = rare_range([] { return rand({rare_length}, GetParam()); });
  EXPECT_TRUE(least >= 0 && least < 0x1p-24 && greatest > 0.99 && greatest < 1) << least << ' ' << greatest;

  const auto expect_within = [](std::pair<double, double> range, double low, double high) {
    EXPECT_GE(range.first, rounded(low));
    EXPECT_LT(range.second, rounded(high));
  };
  for (const std::pair<double, double>& bounds :
       {std::pair(1.0, 2.0), {-0.1, 0.1}, {-3.0, -1.0}, {-6e4, 6e4}, {1e3, 1008.0}}) {
    expect_within(range_after([&](const Tensor& w) { nn::init::uniform_(w, bounds.first, bounds.second); }),
                  bounds.first, bounds.second);
  }
  const double xavier = std::sqrt(6.0 / 32);
  expect_within(range_after([](const Tensor& w) { nn::init::xavier_uniform_(w); }), -xavier, xavier);
  const double kaiming = std::sqrt(6.0 / 16);
  expect_within(range_after([](const Tensor& w) { nn::init::kaiming_uniform_(w); }), -kaiming, kaiming);
  EXPECT_EQ(range_after([](const Tensor& w) { nn::init::uniform_(w, 2, 2); }), std::pair(2.0, 2.0));
}

TEST_P(RareDraws, NormalValuesAreFinite) {
  for (const auto& [least, greatest] : {rare_range([] { return randn({rare_length}, GetParam()); }),
                                        range_after([](const Tensor& w) { nn::init::normal_(w); }),
                                        range_after([](const Tensor& w) { nn::init::xavier_normal_(w, 4); })}) {
    EXPECT_TRUE(least > -9 && least < -2 && greatest > 2 && greatest < 9) << least << ' ' << greatest;
  }
}

TEST_P(RareDraws, WhatIsCertainAlwaysHappens) {
  const Tensor all = ones({rare_length}, GetParam());
  EXPECT_EQ(rare_range([&] { return bernoulli(all); }), std::pair(1.0, 1.0));
  EXPECT_EQ(rare_range([&] { return bernoulli(all * 0); }), std::pair(0.0, 0.0));
  EXPECT_EQ(rare_range([&] { return dropout(all, 1); }), std::pair(0.0, 0.0));

  const double tiny = GetParam() == DType::Float64 ? 5e-324 : 0x1p-24;
  const double vast = GetParam() == DType::Float64 ? 1.7e308 : 6e4;
  for (const double size : {tiny, vast}) {
    const Tensor weights = tensor({0.0, size, size, 0.0}).to(GetParam());
    EXPECT_EQ(rare_range([&] { return multinomial(weights, rare_length, true); }), std::pair(1.0, 2.0));
    EXPECT_EQ(rare_range([&] { return multinomial(weights.expand({rare_length / 4, 4}), 2); }), std::pair(1.0, 2.0));
  }
}

TEST_P(RareDraws, IntegersAreNotRoundedOutOfTheirRange) {
  // From here on the dtype holds only every fourth integer.
  const std::int64_t start = GetParam() == DType::Float16    ? 1 << 12
                             : GetParam() == DType::BFloat16 ? 1 << 9
                             : GetParam() == DType::Float32  ? 1 << 25
                                                             : std::int64_t{1} << 54;
  for (const std::int64_t base : {start, -start - 16}) {
    const Tensor drawn = randint(base + 1, base + 16, {rare_length}, GetParam()).to(DType::Int64) - base;
    expect_values(stack({min(drawn), max(drawn)}), {4, 12});
  }
  expect_error([&] { randint(start + 1, start + 4, {1}, GetParam()); }, "holds no integer in");
}

TEST(RareBounds, ThoseThatTheDTypeCannotHoldAreRefused) {
  expect_error([] { randint(70000, {1}, DType::Float16); }, "randint: 69999 does not fit in f16");
  expect_error([] { nn::init::uniform_(zeros({1}, DType::Float16), 0, 7e4); }, "uniform_: 70000 does not fit in f16");
  expect_error([] { nn::init::uniform_(zeros({1}), -3e38, 3e38); }, "uniform_: 6e+38 does not fit in f32");
}

}  // namespace
}  // namespace warmfuse::test
