// The derivative of each primitive against finite differences of its values, in float64.

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <set>

#include "primitive_cases.h"
#include "testing.h"
#include "warmfuse/autograd.h"
#include "warmfuse/ops.h"

namespace warmfuse::test {
namespace {

using ir::Op;

constexpr std::int64_t point_rows = 3;
constexpr std::int64_t point_columns = 4;
constexpr std::size_t point_size = point_rows * point_columns;
// A power of two, so that the points of a difference are exact even in float32.
constexpr double difference_step = 0x1p-10;
constexpr double tolerance = 1e-6;

/// The elements of all operands, one operand after the other.
using Point = std::vector<double>;

/// Odd 64ths for the first operand and even ones for the second: away from ties, integers, halves and multiples.
Point starting_point(const PrimitiveCase& primitive) {
  const Op op = primitive.op;
  const bool positive = op == Op::Sqrt || op == Op::Log || op == Op::Log1p || op == Op::Pow;
  Point point;
  for (std::size_t i = 0; i < point_size * static_cast<std::size_t>(primitive.operands); ++i) {
    const std::size_t sixty_fourths = i < point_size ? 21 + (i * 5 % point_size * 10) : 50 + (i * 7 % point_size * 6);
    point.push_back(static_cast<double>(sixty_fourths) / (positive || i % 5 < 3 ? 64 : -64));
  }
  return point;
}

/// The vector that second derivatives are multiplied by.
Point direction_at(const Point& point) {
  Point direction;
  for (std::size_t i = 0; i < point.size(); ++i) direction.push_back(i % 3 == 1 ? -1 : 0.5);
  return direction;
}

Tensors tensors_at(const Point& point) {
  Tensors operands;
  for (auto first = point.begin(); first != point.end(); first += point_size) {
    operands.push_back(tensor(Point(first, first + point_size), {point_rows, point_columns}));
  }
  return operands;
}

Point joined(const Tensors& operands) {
  Point point;
  for (const Tensor& operand : operands) {
    for (const double value : operand.to_vector<double>()) point.push_back(value);
  }
  return point;
}

/// A curved function of the result, so that even a linear primitive has second derivatives to get right.
Tensor objective(const Tensor& result) {
  const Tensor phase = arange(result.numel(), DType::Float64).reshape(result.shape());
  return sum(sin(result.to(DType::Float64) + phase));
}

/// The same on the host.
double objective_at(const PrimitiveCase& primitive, const Point& point) {
  double total = 0;
  double phase = 0;
  for (const double value : joined({by_oracle(primitive, tensors_at(point))})) total += std::sin(value + phase++);
  return total;
}

using Field = std::function<double(const Point&)>;

/// A central difference of fourth order.
double slope(const Field& field, const Point& point, const Point& direction) {
  const auto at = [&](double steps) {
    Point moved = point;
    for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += steps * difference_step * direction[i];
    return field(moved);
  };
  return ((8 * (at(1) - at(-1))) - (at(2) - at(-2))) / (12 * difference_step);
}

Point numerical_gradient(const Field& field, const Point& point) {
  Point gradient;
  for (std::size_t i = 0; i < point.size(); ++i) {
    Point axis(point.size());
    axis[i] = 1;
    gradient.push_back(slope(field, point, axis));
  }
  return gradient;
}

/// Zeros stand for absent gradients.
Tensors gradients(const Tensor& y, const Tensors& inputs, bool create_graph) {
  Tensors found(inputs.size());
  if (y.requires_grad()) found = grad({y}, inputs, {.create_graph = create_graph, .allow_unused = true});
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!found[i].defined()) found[i] = zeros_like(inputs[i]);
  }
  return found;
}

/// The gradient of `y`, or for order 2 its Hessian times `direction`.
Tensors differentiate(const Tensor& y, const Tensors& inputs, const Tensors& direction, int order) {
  Tensors first = gradients(y, inputs, order == 2);
  if (order == 1) return first;
  Tensor along = zeros({}, DType::Float64);
  for (std::size_t i = 0; i < inputs.size(); ++i) along = along + sum(first[i] * direction[i]);
  return gradients(along, inputs, false);
}

/// Eagerly, inside a compiled function, and from outside one.
void expect_derivative(const PrimitiveCase& primitive, int order, const Point& expected) {
  const Point point = starting_point(primitive);
  const Tensors inputs = tensors_at(point);
  const Tensors direction = tensors_at(direction_at(point));
  for (const Tensor& input : inputs) input.requires_grad_();
  const auto forward = [&] { return objective(primitive(inputs)); };
  const auto whole = [&] { return differentiate(forward(), inputs, direction, order); };

  EXPECT_TRUE(all_close(joined(whole()), expected, tolerance)) << "eager";
  EXPECT_TRUE(all_close(joined(jit(whole)()), expected, tolerance)) << "inside a compiled function";
  EXPECT_TRUE(all_close(joined(differentiate(jit(forward)(), inputs, direction, order)), expected, tolerance))
      << "from outside a compiled function";
}

/// Of the casts, only the one to float32 both builds a node and resolves a step.
std::vector<PrimitiveCase> differentiable_cases() {
  std::vector<PrimitiveCase> cases = primitive_cases();
  std::erase_if(cases, [](const PrimitiveCase& primitive) {
    return !has(primitive.op, ir::Differentiable) || (primitive.op == Op::Cast && primitive.name != "cast_to_f32");
  });
  return cases;
}

class Derivative : public ::testing::TestWithParam<PrimitiveCase> {
 protected:
  static double value(const Point& point) { return objective_at(GetParam(), point); }
};

TEST_P(Derivative, MatchesFiniteDifferencesAtFirstOrder) {
  expect_derivative(GetParam(), 1, numerical_gradient(value, starting_point(GetParam())));
}

TEST_P(Derivative, MatchesFiniteDifferencesAtSecondOrder) {
  const Point start = starting_point(GetParam());
  const Field directional = [&](const Point& point) { return slope(value, point, direction_at(start)); };
  expect_derivative(GetParam(), 2, numerical_gradient(directional, start));
}

INSTANTIATE_TEST_SUITE_P(Each, Derivative, ::testing::ValuesIn(differentiable_cases()),
                         ::testing::PrintToStringParamName());

TEST(Derivatives, EachDifferentiablePrimitiveHasACase) {
  std::set<Op> covered;
  for (const PrimitiveCase& primitive : differentiable_cases()) covered.insert(primitive.op);
  // The exchanges have their cases in tests/runtime/distributed.
  for (int index = 0; index < static_cast<int>(Op::AllReduce); ++index) {
    const ir::OpInfo& row = ir::info(static_cast<Op>(index));
    EXPECT_EQ(covered.contains(row.op), has(row.op, ir::Differentiable)) << row.name;
  }
}

}  // namespace
}  // namespace warmfuse::test
