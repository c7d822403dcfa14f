// Products, and the running forms of reductions other than the sum.

#include "runtime/ops/common.h"
#include "runtime/ops/lines.h"
#include "warmfuse/ops/reduction.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Applies `function` to the factors of a product. They are multiplied in pairs, so reals go to float64: in float32, a
/// pair might overflow where no product of the first elements does.
Tensor map_factors(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function) {
  return compute([&] {
    const Value v = value_of(op, autocast_range(x));
    if (!is_floating(v.dtype())) return function(cast(v, DType::Int64));
    return cast(function(cast(v, DType::Float64)), v.dtype());
  });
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
    Value factors = as_lines(v, axes);
    if (factors.shape()[1] == 0) factors = pad_axis(factors, 1, 0, 1, 1);
    while (factors.shape()[1] > 1) {
      const Value even = pad_axis(factors, 1, 0, factors.shape()[1] % 2, 1);
      const std::int64_t half = even.shape()[1] / 2;
      const Value first = slice(even, 1, 0, half);
      factors = first * slice(even, 1, half, half);
    }
    return reshape(factors, reduced_shape(v.shape(), axes, keepdim));
  });
}

Tensor cumprod(const Tensor& x, std::int64_t dim) {
  return map_factors("cumprod", x,
                     [&](Value v) { return running_along("cumprod", v, dim, [](Value a, Value b) { return a * b; }); });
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
