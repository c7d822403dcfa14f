#include "warmfuse/ops/reduction.h"

#include <algorithm>
#include <cmath>

#include "runtime/ops/common.h"
#include "runtime/ops/lines.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Reduces the given axes of a value to size 1.
using Reducer = FunctionRef<Value(Value, const Shape&)>;

Value reduce_dims(std::string_view op, Value x, const Dims& dims, bool keepdim, Reducer reducer) {
  const Shape shape = x.shape();
  const Shape axes = axes_of(op, shape, dims);
  return reshape(reducer(x, axes), reduced_shape(shape, axes, keepdim));
}

Tensor reduce_any_dtype(std::string_view op, const Tensor& x, const Dims& dims, bool keepdim, Reducer reducer) {
  return compute([&] { return reduce_dims(op, value_of(op, x), dims, keepdim, reducer); });
}

Tensor reduce_floating(std::string_view op, const Tensor& x, const Dims& dims, bool keepdim, Reducer reducer) {
  return map_floating(op, x, [&](Value v) { return reduce_dims(op, v, dims, keepdim, reducer); });
}

Value summable(Value x) { return is_floating(x.dtype()) ? x : cast(x, DType::Int64); }

Value extreme_over(std::string_view op, Op which, Value x, const Shape& axes) {
  if (count_over(x.shape(), axes) == 0) fail("{}: dimensions {} of {} hold no elements", op, axes, x.shape());
  if (axes.empty() || axes.back() - axes[0] < axes.size() || !x.node().tracked) return reduce_over(which, x, axes);
  // Axes that are apart would be reduced in turn, and ties would then not share the gradient evenly.
  return reshape(reduce(which, as_lines(x, axes), {1}), reduced_shape(x.shape(), axes, true));
}

Tensor extreme(std::string_view op, Op which, const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_any_dtype(op, x, dims, keepdim,
                          [&](Value v, const Shape& axes) { return extreme_over(op, which, v, axes); });
}

/// The same, except that a result of NaN gives each of its elements NaN for a gradient, as in PyTorch.
Tensor extreme_or_nan(std::string_view op, Op which, const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_any_dtype(op, x, dims, keepdim, [&](Value v, const Shape& axes) {
    const Value result = extreme_over(op, which, v, axes);
    if (!result.node().tracked) return result;
    const Value is_lost = is_nan(result);
    const Value factor = select(is_lost, detach(result), zero_like(result));
    return select(is_lost, reduce_over(Op::Sum, v, axes) * factor, result);
  });
}

/// The first position along `axis` that holds the extreme value. If there is a NaN, nothing else equals that value.
Value position_of_extreme(std::string_view op, Op which, Value x, std::int64_t axis) {
  const Shape shape = x.shape();
  x = widen(detach(x));
  Value found = call(Op::Equal, x, broadcast(extreme_over(op, which, x, {axis}), shape));
  if (is_floating(x.dtype())) found = call(Op::Or, found, is_nan(x));
  const Value position = positions(shape, axis);
  return reduce(Op::Min, select(found, position, scalar_like(position, shape[axis])), {axis});
}

Tensor arg_extreme(std::string_view op, Op which, const Tensor& x, std::optional<std::int64_t> dim, bool keepdim) {
  return reduce_any_dtype(op, x, dim ? Dims(*dim) : Dims(), keepdim, [&](Value v, const Shape& axes) {
    if (axes.size() == 1) return position_of_extreme(op, which, v, axes[0]);
    return position_of_extreme(op, which, reshape(v, {v.shape().numel()}), 0);
  });
}

ValuesAndIndices extreme_with_index(std::string_view op, Op which, const Tensor& x, std::int64_t dim, bool keepdim) {
  return record([&] {
    const Value v = value_of(op, x);
    const Shape axes = axes_of(op, v.shape(), dim);
    const Shape shape = reduced_shape(v.shape(), axes, keepdim);
    const std::int64_t axis = axes.empty() ? 0 : axes[0];
    const Value rows = at_least_1d(v);
    const Value index = position_of_extreme(op, which, rows, axis);
    return ValuesAndIndices{.values = tensor_of(reshape(gather(rows, index, axis), shape)),
                            .indices = tensor_of(reshape(index, shape))};
  });
}

/// Two passes, so that a large mean does not cancel the variance. As in PyTorch, the CPU works in float64, whose range
/// holds the square of any float32.
Value variance_over(Value x, const Shape& axes, double correction, Device device) {
  const Shape shape = x.shape();
  if (device.is_cpu()) x = cast(x, DType::Float64);
  const Value centred = x - broadcast(mean_over(x, axes), shape);
  const Value total = reduce_over(Op::Sum, centred * centred, axes);
  return total / scalar_like(total, std::max(static_cast<double>(count_over(shape, axes)) - correction, 0.0));
}

/// x to a power whose slope may be infinite at 0. There the gradient is taken as 0, as in PyTorch.
Value power_flat_at_zero(Value x, double exponent) {
  const Value is_zero = is_equal(x, 0);
  const Value power = real_power(select(is_zero, one_like(x), x), exponent);
  return select(is_zero, constant_like(x, exponent > 0 ? 0 : infinity), power);
}

Value norm_over(Value x, const Shape& axes, double p) {
  if (p == 0) return reduce_over(Op::Sum, cast(truth(x), x.dtype()), axes);
  if (p == 2) return power_flat_at_zero(reduce_over(Op::Sum, x * x, axes), 0.5);
  const Value magnitude = call(Op::Abs, x);
  if (p == 1) return reduce_over(Op::Sum, magnitude, axes);
  if (std::isinf(p)) return extreme_over("norm", p > 0 ? Op::Max : Op::Min, magnitude, axes);
  const Value total = reduce_over(Op::Sum, power_flat_at_zero(magnitude, p), axes);
  if (p > 0) return power_flat_at_zero(total, 1 / p);
  // An element of 0 makes the total infinite, and the norm 0 whatever the others are.
  const Value vanishes = is_infinite(total);
  return select(vanishes, zero_like(total), power_flat_at_zero(select(vanishes, one_like(total), total), 1 / p));
}

/// Whether any element over `axes` is true.
Value any_over(Value flags, const Shape& axes) {
  if (count_over(flags.shape(), axes) > 0) return reduce_over(Op::Max, flags, axes);
  return builder().constant(false, DType::Bool, reduced_shape(flags.shape(), axes, true));
}

}  // namespace

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_any_dtype("sum", autocast_range(x), dims, keepdim,
                          [](Value v, const Shape& axes) { return reduce_over(Op::Sum, summable(v), axes); });
}

Tensor cumsum(const Tensor& x, std::int64_t dim) {
  return compute([&] {
    const Value v = summable(value_of("cumsum", autocast_range(x)));
    const Shape axes = axes_of("cumsum", v.shape(), dim);
    return axes.empty() ? v : cumsum(v, axes[0]);
  });
}

Tensor nansum(const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_any_dtype("nansum", autocast_range(x), dims, keepdim, [](Value v, const Shape& axes) {
    return reduce_over(Op::Sum, summable(select(is_nan(v), zero_like(v), v)), axes);
  });
}

Tensor nanmean(const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_floating("nanmean", x, dims, keepdim, [](Value v, const Shape& axes) {
    const Value counts = call(Op::Equal, v, v);
    const Value total = reduce_over(Op::Sum, select(counts, v, zero_like(v)), axes);
    return total / cast(reduce_over(Op::Sum, summable(counts), axes), total.dtype());
  });
}

Tensor count_nonzero(const Tensor& x, const Dims& dims) {
  return reduce_any_dtype("count_nonzero", x, dims, false,
                          [](Value v, const Shape& axes) { return reduce_over(Op::Sum, summable(truth(v)), axes); });
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_floating("mean", x, dims, keepdim, [](Value v, const Shape& axes) { return mean_over(v, axes); });
}

Tensor var(const Tensor& x, const Dims& dims, double correction, bool keepdim) {
  return reduce_floating("var", x, dims, keepdim,
                         [&](Value v, const Shape& axes) { return variance_over(v, axes, correction, x.device()); });
}

Tensor std(const Tensor& x, const Dims& dims, double correction, bool keepdim) {
  return reduce_floating("std", x, dims, keepdim, [&](Value v, const Shape& axes) {
    return power_flat_at_zero(variance_over(v, axes, correction, x.device()), 0.5);
  });
}

Tensor logsumexp(const Tensor& x, const Dims& dims, bool keepdim) {
  const auto reducer = [](Value v, const Shape& axes) {
    const Shape shape = v.shape();
    if (count_over(shape, axes) == 0) return call(Op::Log, reduce(Op::Sum, v, axes));
    const Value largest = reduce_over(Op::Max, detach(v), axes);
    const Value shift = select(is_infinite(largest), zero_like(largest), largest);
    return call(Op::Log, reduce_over(Op::Sum, call(Op::Exp, v - broadcast(shift, shape)), axes)) + shift;
  };
  return map_real("logsumexp", autocast_range(x),
                  [&](Value v) { return reduce_dims("logsumexp", v, dims, keepdim, reducer); });
}

Tensor norm(const Tensor& x, double p, const Dims& dims, bool keepdim) {
  if (std::isnan(p)) fail("norm: p is NaN");
  return reduce_floating("norm", autocast_range(x), dims, keepdim,
                         [&](Value v, const Shape& axes) { return norm_over(v, axes, p); });
}

Tensor any(const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_any_dtype("any", x, dims, keepdim, [](Value v, const Shape& axes) { return any_over(truth(v), axes); });
}

Tensor all(const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_any_dtype("all", x, dims, keepdim,
                          [](Value v, const Shape& axes) { return negation(any_over(negation(truth(v)), axes)); });
}

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim) {
  return extreme_or_nan("amax", Op::Max, x, dims, keepdim);
}
Tensor amin(const Tensor& x, const Dims& dims, bool keepdim) {
  return extreme_or_nan("amin", Op::Min, x, dims, keepdim);
}
Tensor max(const Tensor& x) { return extreme("max", Op::Max, x, {}, false); }
Tensor min(const Tensor& x) { return extreme("min", Op::Min, x, {}, false); }

ValuesAndIndices max(const Tensor& x, std::int64_t dim, bool keepdim) {
  return extreme_with_index("max", Op::Max, x, dim, keepdim);
}

ValuesAndIndices min(const Tensor& x, std::int64_t dim, bool keepdim) {
  return extreme_with_index("min", Op::Min, x, dim, keepdim);
}

Tensor argmax(const Tensor& x, std::optional<std::int64_t> dim, bool keepdim) {
  return arg_extreme("argmax", Op::Max, x, dim, keepdim);
}

Tensor argmin(const Tensor& x, std::optional<std::int64_t> dim, bool keepdim) {
  return arg_extreme("argmin", Op::Min, x, dim, keepdim);
}

}  // namespace warmfuse
