// Values that fast but careless arithmetic gets wrong.

#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <locale>
#include <vector>

#include "modes.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

using Numbers = EachMode;

// AVX-512 has a sequence of its own for it. WARMFUSE_TEST_STRIDE=1 tries every float.
TEST(SquareRoot, IsCorrectlyRounded) {
  const char* const setting = std::getenv("WARMFUSE_TEST_STRIDE");
  const std::uint64_t stride = setting != nullptr ? std::stoul(setting) : 16411;
  // One special value sends its whole vector the slow way, so each has a vector to itself.
  std::vector<float> values;
  for (const float edge :
       {0.0F, -0.0F, inf, 0x1p-100F, 0x1.fffffep-101F, 0x1.fffffep127F, 0x1.fffffep1F, 0x1.000002p0F})
    values.insert(values.end(), 16, edge);
  for (std::uint64_t bits = 0; bits >> 32 == 0; values.clear()) {
    for (; bits >> 32 == 0 && values.size() < 1 << 20; bits += stride)
      values.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
    const std::vector<float> roots = sqrt(tensor(values)).to_vector<float>();
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float exact = std::sqrt(values[i]);
      const bool same = std::bit_cast<std::uint32_t>(roots[i]) == std::bit_cast<std::uint32_t>(exact);
      ASSERT_TRUE(same || (std::isnan(roots[i]) && std::isnan(exact))) << values[i];
    }
  }
}

TEST(Subnormals, AreFlushedOnEveryThreadByTheSettingAndOnlyInsideCoresOnCpu) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A fresh process, which has not read the settings yet.
  const auto nonzero = [] { return (full({1 << 20}, 0x1p-120) * 0x1p-10 != 0).sum().item<std::int64_t>(); };
  const auto in_child = [&] {
    setenv("WARMFUSE_FLUSH_SUBNORMALS", "1", 1);
    for (int repeat = 0; repeat < 20; ++repeat) EXPECT_EQ(nonzero(), 0);
    const Tensor order = argsort(tensor(std::vector{-0x1p-130F, 0.0F}));
    EXPECT_EQ(order.to_vector<std::int64_t>(), (std::vector<std::int64_t>{0, 1}));
    const volatile float small = 0x1p-120F;
    EXPECT_NE(std::bit_cast<std::uint32_t>(small * 0x1p-10F), 0U);
    std::exit(HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
  };
  EXPECT_EXIT(in_child(), ::testing::ExitedWithCode(EXIT_SUCCESS), "");
  EXPECT_EQ(nonzero(), 1 << 20);
}

TEST_P(Numbers, NanComesThroughExtremesFromAnyPosition) {
  const auto elementwise = function([](const Tensor& x, const Tensor& same) {
    return Tensors{maximum(x, same), maximum(same, x), minimum(x, same), minimum(same, x), relu(x), clamp(x, 0, 100)};
  });
  const auto reductions = function([](const Tensor& x) { return Tensors{max(x), min(x), argmax(x), argmin(x)}; });
  const Tensor clean = arange(67, DType::Float32);
  for (std::size_t position = 0; position < 67; ++position) {
    std::vector<float> values = clean.to_vector<float>();
    values[position] = not_a_number;
    const Tensor x = tensor(values);
    expect_close(elementwise(x, clean), Tensors(6, x), 0);
    const Tensor value = full({}, not_a_number);
    const Tensor index = full({}, position);
    expect_close(reductions(x), {value, value, index, index});
  }
}

TEST_P(Numbers, SoftmaxBearsMaskedAndDistantScores) {
  expect_values(function([](const Tensor& x) { return softmax(x, 0); })(tensor<float>({-inf, -inf, 0, 0})),
                {0, 0, 0.5, 0.5}, 0);
  expect_values(function([](const Tensor& x) { return log_softmax(x, 0); })(tensor<float>({0, -200})), {0, -200}, 0);
}

TEST_P(Numbers, AddingZeroClearsTheSignOfZero) {
  const auto f = function([](const Tensor& x) { return Tensors{1 / (x + 0), 1 / (x + zeros_like(x))}; });
  expect_close(f(tensor({-0.0F})), Tensors(2, tensor({inf})));
}

TEST_P(Numbers, NeitherTimesZeroNorMinusItselfIsAlwaysZero) {
  const auto f = function([](const Tensor& z) { return Tensors{z * 0, z * zeros_like(z), sub(z, z)}; });
  expect_close(f(tensor<float>({inf, not_a_number, 1})), Tensors(3, tensor<float>({not_a_number, not_a_number, 0})));
}

TEST_P(Numbers, ZeroOverZeroIsNanThoughTheCompilerKnowsBoth) {
  const auto f = function([](const Tensor& x) {
    const Tensor zero = logical_xor(x, x).to(DType::Float32);
    return Tensors{relu(zero / zero), relu(remainder(zero, zero))};
  });
  for (const Shape& shape : {Shape{}, Shape{67}}) {
    expect_close(f(clone(ones(shape, DType::Int64))), Tensors(2, full(shape, not_a_number)), 0);
  }
}

TEST_P(Numbers, LongSumsKeepTheirPrecisionAlongEitherAxisOnCpu) {
  constexpr std::int64_t count = 10'000'000;
  const auto f = function([](const Tensor& x, std::int64_t axis) { return sum(x, axis); });
  const Tensor tenths = clone(full({3 * count}, 0.1));
  expect_values(f(tenths.slice(0, 0, count), 0), {1e6}, 1e-5);
  expect_values(f(tenths.reshape({count, 3}), 0), {1e6, 1e6, 1e6}, 1e-5);
  expect_values(f(tenths.reshape({3, count}), 1), {1e6, 1e6, 1e6}, 1e-5);
}

TEST_P(Numbers, SaturatedActivationsHaveExactValuesAndGradients) {
  const auto with_gradient = [](const auto& activation, const Tensor& x) {
    return function([&](const Tensor& input) {
      const Tensor y = activation(input);
      return Tensors{y.detach(), grad(sum(y), input)};
    })(x.requires_grad_());
  };
  for (const Approximate form : {Approximate::Tanh, Approximate::None}) {
    // The exact form is 1e-43 from its limit at -14, which rounds away beside the other elements.
    expect_close(with_gradient([&](const Tensor& x) { return gelu(x, form); }, tensor<float>({-100, -14, 11, 100})),
                 {tensor<float>({0, 0, 11, 100}), tensor<float>({0, 0, 1, 1})}, form == Approximate::Tanh ? 0 : 1e-30);
  }
  expect_close(with_gradient([](const Tensor& x) { return sigmoid(x); }, tensor<float>({-1000, 1000})),
               {tensor<float>({0, 1}), tensor<float>({0, 0})}, 0);
}

TEST_P(Numbers, IntegerDivisionFloorsAndNeverTraps) {
  const auto f =
      function([](const Tensor& a, const Tensor& b) { return Tensors{floor_divide(a, b), remainder(a, b)}; });
  constexpr std::int32_t least = std::numeric_limits<std::int32_t>::min();
  const Tensor a = tensor({-7, 7, -7, least});
  expect_error([&] { f(a, tensor({1, 1, 0, 1})); }, "floor_divide: integer division by zero");
  expect_close(f(a, tensor({2, -2, -2, -1})), {tensor({-4, -4, 3, least}), tensor({1, -1, -1, 0})});
}

TEST_P(Numbers, ACastToBfloat16AndBackRoundsToNearestEven) {
  const auto f = function([](const Tensor& x) { return x.to(DType::BFloat16).to(DType::Float32); });
  expect_values(f(tensor({1.00390625F, 1.01171875F, 257.0F})), {1, 1.015625, 256}, 0);
}

TEST_P(Numbers, EachCallDrawsOneMaskForForwardAndBackward) {
  const Tensor x = ones({256}).requires_grad_();
  const auto forward = function([](const Tensor& input) { return dropout(input); });
  const auto whole = function([](const Tensor& input) {
    const Tensor y = dropout(input);
    return Tensors{y.detach(), grad(sum(y), input)};
  });

  manual_seed(7);
  const Tensor first = forward(x);
  const Tensor second = forward(x);
  EXPECT_FALSE(equal(first, second));
  expect_close(grad(sum(first), x), first, 0);
  expect_close(grad(sum(second), x), second, 0);

  manual_seed(7);
  expect_close(whole(x), {first, first}, 0);
  expect_close(whole(x), {second, second}, 0);
  manual_seed(7);
  expect_close(forward(x), first, 0);
}

/// Makes the comma the decimal point of C++ streams and of the C library. Few systems have such a locale installed.
class DecimalComma {
 public:
  DecimalComma() {
    write_bytes(folder_ / "source",
                "LC_NUMERIC\ndecimal_point \",\"\nthousands_sep \"\"\ngrouping -1\nEND LC_NUMERIC\n");
    write_bytes(folder_ / "characters", "CHARMAP\n<U0000>..<U007F> \\x00\nEND CHARMAP\n");
    const std::string command =
        "cd '" + folder_.path().string() + "' && localedef -c -f ./characters -i ./source ./comma 2>log";
    // NOLINTNEXTLINE(bugprone-command-processor): the test wants a shell. Its status tells of the missing categories.
    EXPECT_NE(std::system(command.c_str()), -1);
    setenv("LOCPATH", folder_.path().c_str(), 1);
    std::locale::global(std::locale(std::locale::classic(), "comma", std::locale::numeric));
    unsetenv("LOCPATH");
    EXPECT_EQ(std::to_string(0.5), "0,500000");
  }
  DecimalComma(const DecimalComma&) = delete;
  DecimalComma& operator=(const DecimalComma&) = delete;
  ~DecimalComma() { std::locale::global(previous_); }

 private:
  TemporaryFolder folder_;
  std::locale previous_;
};

TEST_P(Numbers, ConstantsReachKernelsBitForBitInAnyLocale) {
  const DecimalComma locale;
  // They are selected and not multiplied, since arithmetic on a GPU gives every NaN the same bits.
  const auto f = function([](const Tensor& one, double k) {
    const Tensor from_constant = runtime::record([&] {
      const ir::Value v = runtime::value_of("select_constant", one);
      return runtime::tensor_of(select(ir::apply(ir::Op::Equal, {v, v}), constant_like(v, k), v));
    });
    return cat({from_constant, masked_fill(one, one > 0, k)});
  });
  for (const double k : {1.0 / 3, double{not_a_number}, double{inf}, 1e-40}) {
    for (const float y : f(tensor({1.0F}), k).to_vector<float>()) {
      EXPECT_EQ(std::bit_cast<std::uint32_t>(y), std::bit_cast<std::uint32_t>(static_cast<float>(k))) << k;
    }
    for (const double y : f(tensor({1.0}), k).to_vector<double>()) {
      EXPECT_EQ(std::bit_cast<std::uint64_t>(y), std::bit_cast<std::uint64_t>(k)) << k;
    }
  }
}

TEST_P(Numbers, TheTwoFormsOfGeluStayApartAfterAMatmul) {
  const auto f = function(
      [](const Tensor& x, const Tensor& w, const Tensor& b, Approximate form) { return gelu(matmul(x, w) + b, form); });
  const Tensor x = tensor({1.0F}, {1, 1});
  const Tensor w = tensor({-2.7F, 1.0F}, {1, 2});
  const Tensor b = tensor({0.0F, 0.0F});
  expect_values(f(x, w, b, Approximate::None), {-0.00936083, 0.84134475}, 1e-5);
  expect_values(f(x, w, b, Approximate::Tanh), {-0.00888759, 0.84119199}, 1e-5);
}

INSTANTIATE_TEST_SUITE_P(Each, Numbers, all_modes(), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace warmfuse::test
