#include <numbers>

#include "ir/activations.h"
#include "runtime/ops/common.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse {

using namespace ops;

namespace {

/// False for NaN, so that a select on it lets NaN through on the positive side.
Value at_most_zero(Value x) { return call(Op::LessEqual, x, zero_like(x)); }

Value exact_gelu(Value x) {
  const Value probability = call(Op::Erf, x * (std::numbers::sqrt2 / 2)) * 0.5 + 0.5;
  return x * probability;
}

/// The shift that keeps exp from overflowing. It cancels out, so it needs no gradient.
Value row_maximum(Value x, std::int64_t axis) { return reduce(Op::Max, detach(x), {axis}); }

Tensor map_rows(std::string_view op, const Tensor& x, std::int64_t dim,
                FunctionRef<Value(Value, std::int64_t)> function) {
  return map_floating(op, autocast_range(x), [&](Value v) {
    const Value rows = at_least_1d(v);
    return reshape(function(rows, axis_of(op, rows.shape(), dim)), x.shape());
  });
}

}  // namespace

Value ops::log_sigmoid(Value x) {
  // Selects instead of Abs and Minimum, so that derivatives of every order are right at 0.
  const Value negative = at_most_zero(x);
  const Value tail = call(Op::Log1p, call(Op::Exp, select(negative, x, -x)));
  return select(negative, x, zero_like(x)) - tail;
}

Value ops::softmax_along(Value x, std::int64_t axis, bool zero_empty_rows) {
  const Shape shape = x.shape();
  if (shape[axis] == 0) return x;
  Value shift = row_maximum(x, axis);
  if (zero_empty_rows) shift = select(is_equal(shift, -infinity), zero_like(shift), shift);
  const Value powers = call(Op::Exp, x - broadcast(shift, shape));
  Value total = reduce(Op::Sum, powers, {axis});
  if (zero_empty_rows) total = select(is_equal(total, 0), one_like(total), total);
  return powers * broadcast(1.0 / total, shape);
}

Value ops::log_softmax_along(Value x, std::int64_t axis) {
  const Shape shape = x.shape();
  if (shape[axis] == 0) return x;
  const Value shifted = x - broadcast(row_maximum(x, axis), shape);
  return shifted - broadcast(call(Op::Log, reduce(Op::Sum, call(Op::Exp, shifted), {axis})), shape);
}

Tensor relu(const Tensor& x) {
  return compute([&] {
    const Value v = number_value("relu", x);
    return unless_at_most_zero(v, v);
  });
}

Tensor leaky_relu(const Tensor& x, double negative_slope) {
  return map_floating("leaky_relu", x, [&](Value v) {
    return ir::apply(Op::Select, {call(Op::Less, zero_like(v), v), v, v * scalar_like(v, negative_slope)});
  });
}

// In elu and softplus, exp sees 0 where its branch is not taken: an overflow there would make the gradient NaN.

Tensor elu(const Tensor& x, double alpha) {
  return map_floating("elu", x, [&](Value v) {
    const Value negative = at_most_zero(v);
    const Value curve = call(Op::Expm1, select(negative, v, zero_like(v)));
    return select(negative, curve * scalar_like(v, alpha), v);
  });
}

Tensor softplus(const Tensor& x, double beta, double threshold) {
  return map_floating("softplus", autocast_range(x), [&](Value v) {
    const Value sharpness = scalar_like(v, beta);
    const Value scaled = v * sharpness;
    const Value is_linear = call(Op::Less, scalar_like(v, threshold), scaled);
    const Value curve = call(Op::Log1p, call(Op::Exp, select(is_linear, zero_like(v), scaled)));
    return select(is_linear, v, curve / sharpness);
  });
}

Tensor gelu(const Tensor& x, Approximate approximate) {
  return map_floating("gelu", x,
                      [&](Value v) { return approximate == Approximate::Tanh ? tanh_gelu(v) : exact_gelu(v); });
}

Tensor silu(const Tensor& x) {
  return map_floating("silu", x, [](Value v) { return v * call(Op::Sigmoid, v); });
}

Tensor logsigmoid(const Tensor& x) {
  return map_floating("logsigmoid", x, [](Value v) { return log_sigmoid(v); });
}

Tensor softmax(const Tensor& x, std::int64_t dim) {
  return map_rows("softmax", x, dim, [](Value v, std::int64_t axis) { return softmax_along(v, axis); });
}

Tensor log_softmax(const Tensor& x, std::int64_t dim) {
  return map_rows("log_softmax", x, dim, [](Value v, std::int64_t axis) { return log_softmax_along(v, axis); });
}

}  // namespace warmfuse
