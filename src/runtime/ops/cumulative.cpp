// Products, and the running forms of reductions other than the sum.

#include <algorithm>
#include <array>

#include "runtime/ops/common.h"
#include "runtime/ops/lines.h"
#include "warmfuse/ops/reduction.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Factors are not multiplied in their order, so reals go to float64: in float32, a few might overflow where no product
/// of the first elements does.
Value as_factor(Value x) { return cast(x, is_floating(x.dtype()) ? DType::Float64 : DType::Int64); }

/// Applies `function` to the operand of a product, and gives the result its dtype.
Tensor map_factors(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function) {
  return compute([&] {
    const Value v = value_of(op, autocast_range(x));
    return cast(function(v), is_floating(v.dtype()) ? v.dtype() : DType::Int64);
  });
}

/// Each round is one loop, which multiplies several parts of the axis. Converting them there saves storing them wide.
Value product_along(Value x, std::int64_t axis) {
  constexpr std::int64_t most_parts = 8;
  if (x.shape()[axis] == 0) return pad_axis(x, axis, 0, 1, 1);
  while (x.shape()[axis] > 1) {
    const std::int64_t size = x.shape()[axis];
    const std::int64_t parts = std::min(size, most_parts);
    const std::int64_t length = size / parts;
    const std::int64_t used = parts * length;
    Value product = as_factor(slice(x, axis, 0, length));
    for (std::int64_t start = length; start < used; start += length)
      product = product * as_factor(slice(x, axis, start, length));
    x = used == size ? product : concat(std::array{product, as_factor(slice(x, axis, used, size - used))}, axis);
  }
  return x;
}

Value running_along(std::string_view op, Value x, std::int64_t dim, Combine combine) {
  const Shape axes = axes_of(op, x.shape(), dim);
  return axes.empty() ? x : running(x, axes[0], combine);
}

ValuesAndIndices running_extreme(std::string_view op, Op which, const Tensor& x, std::int64_t dim) {
  return record([&] {
    const Value v = at_least_1d(value_of(op, x));
    const std::int64_t axis = axis_of(op, v.shape(), dim);
    const Value plain = comparable(detach(v));
    const Value best = running(plain, axis, [&](Value a, Value b) { return call(which, a, b); });
    const Value leads = call(Op::Or, call(Op::Equal, plain, best), is_nan(plain));
    const Value position = positions(v.shape(), axis);
    const Value index = running(select(leads, position, zero_like(position)), axis,
                                [](Value a, Value b) { return call(Op::Maximum, a, b); });
    return ValuesAndIndices{.values = tensor_of(reshape(gather(v, index, axis), x.shape())),
                            .indices = tensor_of(reshape(index, x.shape()))};
  });
}

}  // namespace

Tensor prod(const Tensor& x, const Dims& dims, bool keepdim) {
  return map_factors("prod", x, [&](Value v) {
    const Shape axes = axes_of("prod", v.shape(), dims);
    const Shape result = reduced_shape(v.shape(), axes, keepdim);
    for (const std::int64_t axis : axes) v = product_along(v, axis);
    return reshape(v, result);
  });
}

Tensor cumprod(const Tensor& x, std::int64_t dim) {
  return map_factors("cumprod", x, [&](Value v) {
    return running_along("cumprod", as_factor(v), dim, [](Value a, Value b) { return a * b; });
  });
}

Tensor logcumsumexp(const Tensor& x, std::int64_t dim) {
  return map_floating("logcumsumexp", x, [&](Value v) {
    // The gradient is the exponential of differences of running results, so those need more digits than the input has.
    return running_along("logcumsumexp", cast(v, DType::Float64), dim,
                         [](Value a, Value b) { return log_add_exp(a, b); });
  });
}

ValuesAndIndices cummax(const Tensor& x, std::int64_t dim) { return running_extreme("cummax", Op::Maximum, x, dim); }
ValuesAndIndices cummin(const Tensor& x, std::int64_t dim) { return running_extreme("cummin", Op::Minimum, x, dim); }

Tensor diff(const Tensor& x, std::int64_t n, std::int64_t dim) {
  if (n < 0) fail("diff: the order {} is negative", n);
  return compute([&] {
    Value v = widen(value_of("diff", x));
    const std::int64_t axis = axis_of("diff", v.shape(), dim);
    for (std::int64_t i = 0; i < n && v.shape()[axis] > 0; ++i) {
      const std::int64_t length = v.shape()[axis] - 1;
      const Value later = slice(v, axis, length > 0 ? 1 : 0, length);
      v = call(v.dtype() == DType::Bool ? Op::Xor : Op::Sub, later, slice(v, axis, 0, length));
    }
    return cast(v, x.dtype());
  });
}

}  // namespace warmfuse
