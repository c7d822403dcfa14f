#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "modes.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using enum DType;

TEST(Float16, EveryBitPatternHasItsValueAndComesBack) {
  std::vector<std::uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  const Tensor wide = from_bytes(std::as_bytes(std::span(bits)), {std::ssize(bits)}, Float16).to(Float32);
  const std::vector<float> values = wide.to_vector<float>();
  std::vector<std::uint16_t> back(bits.size());
  wide.to(Float16).read(Float16, std::as_writable_bytes(std::span(back)));
  for (const std::uint16_t pattern : bits) {
    const int exponent = pattern >> 10 & 31;
    const int fraction = pattern & 1023;
    if (exponent == 31 && fraction != 0) {
      ASSERT_TRUE(std::isnan(values[pattern]) && (back[pattern] & 0x7FFF) > 0x7C00) << pattern;
      continue;
    }
    const double size = exponent == 0    ? fraction * 0x1p-24
                        : exponent == 31 ? inf
                                         : std::ldexp(1 + fraction / 1024.0, exponent - 15);
    ASSERT_EQ(values[pattern], pattern >> 15 != 0 ? -size : size) << pattern;
    ASSERT_EQ(back[pattern], pattern);
  }
}

TEST(Float16, RoundsToNearestEvenAndOverflowsToInfinity) {
  const Tensor x =
      tensor<float>({2049, 2051, 2049.5F, 4095, 65519, 65520, -1e30F, 0x1p-25F, 0x3p-25F, 0x1.01p-25F, 0x1.FFEp-15F});
  const std::vector<float> expected{2048, 2052, 2050, 4096, 65504, inf, -inf, 0, 0x1p-23F, 0x1p-24F, 0x1p-14F};
  const auto round = [&] { return x.to(Float16); };
  EXPECT_EQ(round().to_vector<float>(), expected);
  EXPECT_EQ(by_oracle(round).to_vector<float>(), expected);
}

TEST(Float16, ComputesInFloat32) {
  const Tensor x = ones({2, 4096}, Float16).requires_grad_();
  const Tensor product = matmul(x, x.t());  // A sum kept in float16 would stop at 2048.
  expect_close(product, full({2, 2}, 4096, Float16), 0);
  expect_close(grad(product.sum(), x), full({2, 4096}, 4, Float16), 0);
  expect_close(scaled_dot_product_attention(x, x, x), x, 0);
  EXPECT_EQ(cat({x, x.to(BFloat16)}).dtype(), Float32);
  EXPECT_THAT(to_string(full({1}, 0.5, Float16)),
              ::testing::AllOf(::testing::HasSubstr("f16"), ::testing::HasSubstr("0.5")));
}

class RoundedOnce : public EachMode {};
INSTANTIATE_TEST_SUITE_P(, RoundedOnce, all_modes(), ::testing::PrintToStringParamName());

TEST_P(RoundedOnce, AnOperandThatTheResultCouldNotHoldCountsInFull) {
  const Tensor x = tensor({0.125F, 0.0F}).to(Float16);
  expect_values(function([](const Tensor& a, const Tensor& b) { return a * b; })(x, full({}, 131072.0)), {16384, 0}, 0);

  const Tensor y = tensor({256, 512}).to(BFloat16);
  const auto in_place = function([](const Tensor& a, const Tensor& b) { return a.clone().div_(b); });
  expect_values(in_place(y, full({}, 257)), {255 / 256.0, 255 / 128.0}, 0);
}

TEST_P(RoundedOnce, EachBinaryOpGivesItsFloat32ResultRounded) {
  const auto each_op = [](const Tensor& x, const Operand& other) {
    return stack({x + other, other - x, x * other, x / other, other / x, floor_divide(x, other), x % other,
                  pow(x, other), maximum(x, other), clamp(x, {}, other), lerp(x, zeros_like(x), other)});
  };
  for (const DType dtype : {Float16, BFloat16}) {
    const Tensor x = tensor({0.0F, 0x1p-24F, 0.125F, -1.0F, 3.0F, 128.0F, -65280.0F}).to(dtype);
    for (const Tensor& other : {full({}, 131072.0), full({}, 1e-9), full({}, 1.0003), full({}, 2049)}) {
      const auto with_tensor = function([&](const Tensor& a, const Tensor& b) { return each_op(a, b); });
      const Tensor actual = with_tensor(x, other);
      const Tensor expected = each_op(x.to(Float32), other).to(dtype);
      EXPECT_EQ(actual.dtype(), dtype);
      EXPECT_TRUE(allclose(actual, expected, 0, 0, true)) << other << actual << expected;
    }
  }
}

TEST(HalfPrecision, AutocastGivesLossesInFloat32) {
  const Autocast mixed;
  for (const DType dtype : {Float16, BFloat16})
    EXPECT_EQ(cross_entropy(ones({2, 3}, dtype), tensor<std::int64_t>({0, 1})).dtype(), Float32);
}

TEST(HalfPrecision, AutocastTakesFloat16Operands) {
  const Autocast mixed;
  const Tensor product = linear(ones({2, 3}, DType::Float16), ones({1, 3}));
  EXPECT_EQ(product.dtype(), DType::BFloat16);
  expect_values(product, {3, 3});
}

}  // namespace
}  // namespace warmfuse::test
