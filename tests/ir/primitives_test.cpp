// Generated code against the oracle, one primitive at a time.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <set>

#include "primitive_cases.h"
#include "runtime/record/record.h"
#include "support/element.h"
#include "testing.h"
#include "warmfuse/ops.h"

namespace warmfuse::test {
namespace {

using ir::Op;

std::vector<Scalar> special_values(DType dtype) {
  if (is_floating(dtype)) {
    const bool wide = dtype == DType::Float64;
    const double largest = wide ? 1.7e308 : dtype == DType::Float16 ? 65504 : 3.3e38;
    const double subnormal = wide ? 1e-310 : dtype == DType::Float16 ? 3e-6 : 1e-39;
    return {0.0,     -0.0, 1,         -1,     inf,  -inf,   not_a_number, largest, -largest, subnormal,  -subnormal,
            0.5,     -0.5, 1.5,       2.5,    -2.5, 2,      -3,           0.1,     -1e-5,    1.00390625, 88.5,
            -100.25, 257,  8388607.5, 0x1p31, -3e9, 0x1p63, -1e19};
  }
  using Narrow = std::numeric_limits<std::int32_t>;
  using Wide = std::numeric_limits<std::int64_t>;
  return {0,
          1,
          -1,
          2,
          -2,
          7,
          -7,
          127,
          128,
          255,
          256,
          16777217,
          Narrow::max(),
          Narrow::min(),
          Wide::max(),
          Wide::min(),
          (std::int64_t{1} << 53) + 1,
          (std::int64_t{1} << 60) + (std::int64_t{1} << 36) + 1};
}

/// Element (row, column) of one operand.
using Pattern = std::function<Scalar(std::int64_t row, std::int64_t column)>;

/// The first operand varies along rows and the second down columns, so a large enough matrix holds every pair.
Pattern special_pattern(DType dtype, int operand) {
  return [values = special_values(dtype), operand](std::int64_t row, std::int64_t column) {
    return values[static_cast<std::size_t>(operand == 0 ? column : row) % values.size()];
  };
}

/// Quarters, whose sums are exact in any order; with a few NaNs and infinities if asked.
Pattern summable_pattern(DType dtype, int operand, bool with_limits) {
  return [=](std::int64_t row, std::int64_t column) -> Scalar {
    const std::int64_t value = (((row * 31) + (column * column * 7) + (row * column) + operand) % 61) - 30;
    if (!is_floating(dtype)) return with_limits ? value * 0x0123456789ABCDEF : value;
    if (with_limits && row == 2 && column % 30 == 5) return not_a_number;
    if (with_limits && row >= 4 && row <= 5 && column == 2 + operand) return row == 4 ? inf : -inf;
    return static_cast<double>(value) / 4;
  };
}

Tensor matrix(std::int64_t rows, std::int64_t columns, DType dtype, const Pattern& pattern) {
  std::vector<std::byte> bytes(static_cast<std::size_t>(rows * columns * size_of(dtype)));
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    store_element(bytes.data() + (i * size_of(dtype)), dtype, pattern(i / columns, i % columns));
  }
  return from_bytes(bytes, {rows, columns}, dtype);
}

enum class Layout : std::uint8_t { Dense, Transposed, Stepped, SameRows, SameColumns };

Tensor operand_in(Layout layout, const Shape& shape, DType dtype, const Pattern& pattern) {
  const std::int64_t rows = shape[0];
  const std::int64_t columns = shape[1];
  switch (layout) {
    case Layout::Dense: break;
    case Layout::Transposed:
      return matrix(shape[1], shape[0], dtype, [&](auto i, auto j) { return pattern(j, i); }).t();
    case Layout::Stepped:
      return matrix(rows, (2 * columns) + 1, dtype, [&](auto i, auto j) { return pattern(i, j / 2); })
          .slice(1, 1, to_end, 2);
    case Layout::SameRows: return matrix(1, columns, dtype, pattern).expand(shape);
    case Layout::SameColumns: return matrix(rows, 1, dtype, pattern).expand(shape);
  }
  return matrix(rows, columns, dtype, pattern);
}

std::vector<Scalar> elements_of(const Tensor& tensor) {
  const std::int64_t size = size_of(tensor.dtype());
  std::vector<std::byte> bytes(static_cast<std::size_t>(tensor.numel() * size));
  tensor.read(tensor.dtype(), bytes);
  std::vector<Scalar> elements;
  elements.reserve(static_cast<std::size_t>(tensor.numel()));
  for (std::int64_t i = 0; i < tensor.numel(); ++i) {
    elements.push_back(load_element(bytes.data() + (i * size), tensor.dtype()));
  }
  return elements;
}

bool accumulates(Op op) {
  return ir::kind(op) == ir::OpKind::Reduction || op == Op::ScatterAdd || op == Op::Matmul || op == Op::GroupedMatmul ||
         op == Op::Cumsum || has(op, ir::Convolves);
}

/// 0 for the ops whose result is exactly specified. Otherwise 4 ULP; 16 bits are rounded from float32, so 1.
double allowed_error(Op op, DType dtype, double expected) {
  const bool approximate = ir::kind(op) == ir::OpKind::Elementwise && !has(op, ir::Exact);
  if (!approximate || !std::isfinite(expected) || expected == 0) return 0;
  const int exponent = std::max(std::ilogb(expected), dtype == DType::Float64 ? -1022 : -126);
  if (dtype == DType::Float16) return std::ldexp(1, std::max(exponent, -14) - 10);
  if (dtype == DType::BFloat16) return std::ldexp(1, exponent - 7);
  return std::ldexp(4, exponent - (dtype == DType::Float64 ? 52 : 23));
}

bool agrees(Op op, DType dtype, Scalar actual, Scalar expected) {
  if (!is_floating(dtype)) return actual.integer() == expected.integer();
  const double a = actual.real();
  const double e = expected.real();
  if (std::isnan(e)) return std::isnan(a);
  if (a == e) return std::signbit(a) == std::signbit(e) || accumulates(op);
  return std::abs(a - e) <= allowed_error(op, dtype, e);
}

class Primitive : public ::testing::TestWithParam<PrimitiveCase> {
 protected:
  /// At every dtype. `layouts` has one entry per operand of a binary op.
  static void expect_agreement(const Shape& shape, const std::vector<Layout>& layouts, bool with_limits = true) {
    const PrimitiveCase& primitive = GetParam();
    for (const DType dtype : all_dtypes()) {
      if (!primitive.takes(dtype)) continue;
      SCOPED_TRACE(std::string(name_of(dtype)) + to_string(shape));
      Tensors inputs;
      for (int i = 0; i < primitive.operands; ++i) {
        const Pattern pattern =
            accumulates(primitive.op) ? summable_pattern(dtype, i, with_limits) : special_pattern(dtype, i);
        inputs.push_back(operand_in(layouts.at(static_cast<std::size_t>(i)), shape, dtype, pattern));
      }
      expect_same_elements(inputs);
    }
  }

 private:
  static void expect_same_elements(const Tensors& inputs) {
    const PrimitiveCase& primitive = GetParam();
    const Tensor expected = by_oracle(primitive, inputs);
    const Tensor actual = primitive(inputs);
    ASSERT_EQ(actual.dtype(), expected.dtype());
    ASSERT_EQ(to_string(actual.shape()), to_string(expected.shape()));
    const std::vector<Scalar> got = elements_of(actual);
    const std::vector<Scalar> wanted = elements_of(expected);
    for (std::size_t i = 0; i < got.size(); ++i) {
      ASSERT_TRUE(agrees(primitive.op, actual.dtype(), got[i], wanted[i]))
          << "element " << i << " is " << got[i].real() << ", expected " << wanted[i].real();
    }
  }
};

TEST_P(Primitive, MatchesTheOracleOnSpecialValues) { expect_agreement({29, 37}, {Layout::Dense, Layout::Dense}); }

TEST_P(Primitive, MatchesTheOracleAtOddSizes) {
  for (const Shape& shape : {Shape{1, 1}, Shape{3, 1}, Shape{1, 5}, Shape{7, 131}, Shape{131, 9}}) {
    expect_agreement(shape, {Layout::Dense, Layout::Dense}, false);
  }
  const bool needs_elements = GetParam().op == Op::Max || GetParam().op == Op::Min;
  if (!needs_elements) expect_agreement({0, 3}, {Layout::Dense, Layout::Dense});
}

TEST_P(Primitive, MatchesTheOracleOnStridedAndBroadcastOperands) {
  expect_agreement({29, 37}, {Layout::Transposed, Layout::SameColumns}, false);
  expect_agreement({29, 37}, {Layout::Stepped, Layout::Transposed}, false);
  expect_agreement({29, 37}, {Layout::SameRows, Layout::Stepped}, false);
}

INSTANTIATE_TEST_SUITE_P(Each, Primitive, ::testing::ValuesIn(primitive_cases()), ::testing::PrintToStringParamName());

TEST(Primitives, EachHasACaseThatBuildsIt) {
  std::set<Op> built;
  for (const PrimitiveCase& primitive : primitive_cases()) {
    for (const DType dtype : all_dtypes()) {
      if (!primitive.takes(dtype)) continue;
      const Tensor x = matrix(3, 4, dtype, special_pattern(dtype, 0));
      runtime::with_recording([&] {
        const std::vector<ir::Value> operands(static_cast<std::size_t>(primitive.operands),
                                              runtime::value_of("test", x));
        if (primitive.build(operands).node().op == primitive.op) built.insert(primitive.op);
      });
    }
  }
  // The exchanges have their cases in tests/runtime/distributed. The markers, which come after those, never run.
  for (int index = 0; index < static_cast<int>(Op::AllReduce); ++index) {
    EXPECT_TRUE(built.contains(static_cast<Op>(index))) << ir::info(static_cast<Op>(index)).name << " has no case";
  }
}

TEST(Primitives, AFailedCheckReadsTheSameFromKernelsAndTheOracle) {
  const Tensor x = tensor<std::int64_t>({3, 0, -100, 5});
  const auto checked = [&](const std::function<ir::Value(ir::Value)>& check) {
    runtime::record([&] { return runtime::tensor_of(check(runtime::value_of("test", x))); });
  };
  const auto expect_errors = [&] {
    const ir::Label label = ir::intern("lookup");
    expect_error([&] { checked([&](ir::Value v) { return ir::check_index(label, v, 5, -100); }); },
                 "lookup: index 5 is out of range for size 5");
    expect_error([&] { checked([&](ir::Value v) { return ir::check_index(label, v, 6); }); },
                 "lookup: index -100 is out of range for size 6");
    expect_error([&] { checked([&](ir::Value v) { return ir::check_divisor(label, v); }); },
                 "lookup: integer division by zero");
  };
  expect_errors();
  const OracleScope oracle;
  expect_errors();
}

}  // namespace
}  // namespace warmfuse::test
