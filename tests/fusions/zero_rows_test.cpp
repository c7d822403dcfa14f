#include "jit/cpu/zero_rows.h"

#include <bit>
#include <cstdlib>
#include <random>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

/// The multiply-adds that `body` leaves out.
std::int64_t skipped_by(const std::function<void()>& body) {
  const std::int64_t before = exec::cpu::skipped_flops();
  body();
  return (exec::cpu::skipped_flops() - before) / 2;
}

/// A column of ones for the rows that are `live`, and zeros for the others.
Tensor row_mask(std::int64_t rows, const std::function<bool(std::int64_t)>& live) {
  std::vector<float> values;
  values.reserve(static_cast<std::size_t>(rows));
  for (std::int64_t row = 0; row < rows; ++row) values.push_back(live(row) ? 1 : 0);
  return tensor(values).reshape({rows, 1});
}

/// Sequences of 40 rows, of which a different number are live in each. That makes 75 of the first 200.
Tensor padding_mask(std::int64_t rows) {
  return row_mask(rows, [](std::int64_t row) { return row % 40 < 1 + row / 40 * 7 % 40; });
}

std::vector<std::uint64_t> bits_in(const Tensor& tensor) {
  std::vector<std::uint64_t> bits;
  for (const double value : tensor.to_vector<double>()) bits.push_back(std::bit_cast<std::uint64_t>(value));
  return bits;
}

TEST(ZeroRows, BothProductsOfALinearLayerSkipThemOnCpu) {
  for (const DType dtype : {DType::Float32, DType::Float64, DType::BFloat16}) {
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(std::string(name_of(dtype)) + (transposed ? " transposed" : ""));
      // Small integers, whose sums are exact in any order.
      const auto whole = [&](const Shape& shape) { return floor(rand(shape) * 3 - 1).to(dtype); };
      const Tensor x = whole({200, 140}).requires_grad_();
      const Tensor weight = whole(transposed ? Shape{155, 140} : Shape{140, 155}).requires_grad_();
      const Tensor bias = whole({155}).requires_grad_();
      const auto gradients = jit([&](const Tensor& seed) {
        const Tensor y = transposed ? linear(x, weight, bias) : matmul(x, weight) + bias;
        return grad({y}, {x, weight, bias}, {.grad_outputs = {seed}});
      });
      const Tensor dense = whole({200, 155});
      const Tensor padded = dense * padding_mask(200).to(dtype);  // Its zeros have both signs.
      expect_close(gradients(padded), by_oracle(gradients, padded), 0);
      EXPECT_EQ(skipped_by([&] { gradients(padded); }), 2 * 125 * 140 * 155);
      EXPECT_EQ(skipped_by([&] { gradients(dense); }), 0);
    }
  }
}

TEST(ZeroRows, TheOtherRowsKeepTheirBitsAndTheZerosArePositiveOnCpu) {
  const Tensor a = randn({200, 800});
  const Tensor b = randn({800, 300});
  const Tensor mask = padding_mask(200);
  const Tensor expected = where(mask > 0, matmul(a, b), zeros({}));
  EXPECT_EQ(skipped_by([&] { EXPECT_TRUE(bits_in(matmul(a * mask, b)) == bits_in(expected)); }), 125 * 800 * 300);
}

TEST(ZeroRows, NanAndInfinityInTheOtherOperandComeThroughOnCpu) {
  const auto products = jit([](const Tensor& g, const Tensor& weight, const Tensor& x) {
    return Tensors{matmul(g, weight), matmul(g.transpose(0, 1), x), matmul(x.transpose(0, 1), g)};
  });
  for (const DType dtype : {DType::Float32, DType::Float64, DType::BFloat16}) {
    SCOPED_TRACE(name_of(dtype));
    const Tensor g = (ones({200, 151}) * padding_mask(200)).to(dtype);
    const Tensor weight = ones({151, 143}).to(dtype);
    const Tensor x = ones({200, 143}).to(dtype);
    // Rows 2 to 39 are padding. The columns are the first, one in the middle, and one after the last whole word.
    for (const auto& [row, column, value] : {std::tuple(3, 0, inf), {20, 33, not_a_number}, {39, 142, -inf}}) {
      weight.select(0, row).select(0, column).fill_(value);
      x.select(0, row).select(0, column).fill_(value);
    }
    expect_close(products(g, weight, x), by_oracle(products, g, weight, x), 0);
    EXPECT_EQ(skipped_by([&] { products(g, weight, x); }), (125 + 2 * 122) * 151 * 143);
  }
}

TEST(ZeroRows, OneTinyElementAnywhereKeepsItsRowOnCpu) {
  // Row i has its only value in column i, and the rows after those have none.
  const Tensor a = cat({eye(75), zeros({125, 75})}, 0) * std::numeric_limits<float>::min();
  const auto products = jit([](const Tensor& g, const Tensor& weight, const Tensor& x) {
    return Tensors{matmul(g, weight), matmul(g.transpose(0, 1), x)};
  });
  const Tensor weight = randn({75, 300}) * 1e30;
  const Tensor x = randn({200, 300}) * 1e30;
  expect_matches_oracle(products, a, weight, x);
  EXPECT_EQ(skipped_by([&] { products(a, weight, x); }), 2 * 125 * 75 * 300);
}

TEST(ZeroRows, AChainSkipsThemInEachOfItsMatmulsOnCpu) {
  const Tensor x = randn({960, 128}).requires_grad_();
  const Tensor up = (randn({384, 128}) / 11).requires_grad_();
  const Tensor down = (randn({128, 384}) / 14).requires_grad_();
  const Tensor bias = randn({384}).requires_grad_();
  const auto gradients = [&](const Tensor& seed) {
    const Tensor y = layer_norm(x + linear(gelu(linear(x, up, bias)), down), {128});
    return grad({y}, {x, up, down, bias}, {.grad_outputs = {seed}});
  };
  const auto chained = jit(gradients);
  const auto unchained = jit(gradients, {.disable_passes = {"chain_rows"}});
  const Tensor seed = randn({960, 128}) * row_mask(960, [](std::int64_t row) { return row % 20 < 7; });
  EXPECT_EQ(skipped_by([&] { unchained(seed); }), 4 * 624 * 128 * 384);
  EXPECT_EQ(skipped_by([&] { chained(seed); }), 4 * 624 * 128 * 384);
  expect_close(chained(seed), unchained(seed));
  EXPECT_TRUE(bits_in(chained(seed)[0]) == bits_in(unchained(seed)[0]));
}

TEST(ZeroRows, AGroupedMatmulSkipsThemInEachGroupOnCpu) {
  const Tensor x = randn({400, 144}).requires_grad_();
  const Tensor weights = randn({2, 144, 150}).requires_grad_();
  const Tensor ends = tensor(std::vector<std::int64_t>{200, 400});
  const auto gradients = jit(
      [&](const Tensor& seed) { return grad({grouped_mm(x, weights, ends)}, {x, weights}, {.grad_outputs = {seed}}); });
  const Tensor seed = randn({400, 150}) * cat({padding_mask(200), zeros({200, 1})}, 0);
  expect_matches_oracle(gradients, seed);
  // One step of the second group's depth stays.
  EXPECT_EQ(skipped_by([&] { gradients(seed); }), (2 * 325 - 1) * 144 * 150);
}

TEST(ZeroRows, PiecesHaveEqualWork) {
  exec::cpu::RowList live;
  for (std::int64_t row = 0; row < 600; ++row) live.push_back(row);
  // The 3,600 zero rows are as much work as the live ones.
  EXPECT_EQ(exec::cpu::cut_evenly(4200, live, 4, 12), (exec::cpu::RowList{0, 300, 600, 2400, 4200}));
}

// WARMFUSE_TEST_PROGRAMS tries more. Whole numbers make every sum exact, so a sum of two dense products is the answer.
TEST(ZeroRows, RandomPatternsAndSizesGiveTheDenseResultOnCpu) {
  const auto products = jit([](const Tensor& g, const Tensor& weight, const Tensor& x) {
    const Tensor in_epilogue = matmul(g, weight.transpose(0, 1).contiguous().transpose(0, 1) * 2) + x;
    return Tensors{matmul(g, weight),  in_epilogue,
                   in_epilogue.sum(0), matmul(g.transpose(0, 1), x),
                   g.sum(0),           matmul(x.transpose(0, 1), g) * 2};
  });
  const char* const wanted = std::getenv("WARMFUSE_TEST_PROGRAMS");
  for (unsigned seed = 0; seed < (wanted != nullptr ? std::stoul(wanted) : 6); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 dice(seed);
    const auto size = [&](unsigned most) { return static_cast<std::int64_t>(165 + dice() % most); };
    const std::int64_t rows = size(seed % 4 == 0 ? 2500 : 500);
    const std::int64_t depth = size(seed % 4 == 1 ? 1200 : 100);
    const std::int64_t columns = size(seed % 2 == 0 ? 100 : 500);
    const auto run = static_cast<std::int64_t>(1 + dice() % (seed % 3 == 0 ? 2 : 50));
    const auto share = dice() % 4;
    bool is_live = false;
    const Tensor mask = row_mask(rows, [&](std::int64_t row) {
      if (row % run == 0) is_live = dice() % 5 < share;
      return is_live && row % 3 + run > 2;
    });
    const auto whole = [&](const Shape& shape) { return floor(rand(shape) * 5 - 2); };
    const Tensor g = whole({rows, depth}) * mask;
    const Tensor weight = whole({depth, columns});
    const Tensor x = whole({rows, columns});
    Tensors actual;
    EXPECT_GT(skipped_by([&] { actual = products(g, weight, x); }), 0);
    const Tensors above = products(g + 3, weight, x);
    const Tensors below = products(g - 3, weight, x);
    for (std::size_t i = 0; i < actual.size(); ++i) expect_close(actual[i], (above[i] + below[i]) / 2, 0);
  }
}

}  // namespace
}  // namespace warmfuse::test
