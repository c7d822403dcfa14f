#include "runtime/ops/common.h"
#include "warmfuse/ops/activation.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse {

using namespace ops;

namespace {

/// NaN comes through, and a value on a bound gets no gradient.
Value limited(Value x, Value low, Value high) {
  const Value is_low = call(Op::LessEqual, x, low);
  return select(is_low, low, select(call(Op::LessEqual, high, x), high, x));
}

Value hard_sigmoid(Value x) {
  const Value shifted = x + 3.0;
  const Value low = zero_like(x);
  return limited(shifted, low, constant_like(x, 6)) * (1.0 / 6);
}

/// x if positive, else `height` * (exp(x / width) - 1). Where it is not taken, exp sees 0, lest it overflow.
Value exponential_unit(Value x, Value height, Value width) {
  const Value negative = call(Op::LessEqual, x, zero_like(x));
  return select(negative, height * call(Op::Expm1, select(negative, x, zero_like(x)) / width), x);
}

Value leaky(Value x, Value slope) {
  const Value positive = call(Op::Less, zero_like(x), x);
  return select(positive, x, x * slope);
}

}  // namespace

Tensor hardtanh(const Tensor& x, double min_val, double max_val) {
  if (!(min_val <= max_val)) fail("hardtanh: min_val {} is above max_val {}", min_val, max_val);
  return map_floating("hardtanh", x, [&](Value v) {
    const Value low = scalar_like(v, min_val);
    return limited(v, low, scalar_like(v, max_val));
  });
}

Tensor relu6(const Tensor& x) {
  return map_floating("relu6", x, [](Value v) {
    const Value low = zero_like(v);
    return limited(v, low, constant_like(v, 6));
  });
}

Tensor hardsigmoid(const Tensor& x) {
  return map_floating("hardsigmoid", x, [](Value v) { return hard_sigmoid(v); });
}

Tensor hardswish(const Tensor& x) {
  return map_floating("hardswish", x, [](Value v) { return v * hard_sigmoid(v); });
}

Tensor hardshrink(const Tensor& x, double lambd) {
  return map_floating("hardshrink", x, [&](Value v) {
    return ir::apply(Op::Select,
                     {ir::apply(Op::LessEqual, {call(Op::Abs, v), scalar_like(v, lambd)}), zero_like(v), v});
  });
}

Tensor softshrink(const Tensor& x, double lambd) {
  if (!(lambd >= 0)) fail("softshrink: lambd {} must not be negative", lambd);
  return map_floating("softshrink", x, [&](Value v) {
    const Value reach = scalar_like(v, lambd);
    const Value moved = ir::apply(Op::Select, {call(Op::Less, v, zero_like(v)), v + reach, v - reach});
    return ir::apply(Op::Select, {call(Op::LessEqual, call(Op::Abs, v), reach), zero_like(v), moved});
  });
}

Tensor softsign(const Tensor& x) {
  return map_real("softsign", x, [](Value v) { return v / (call(Op::Abs, v) + 1.0); });
}

Tensor tanhshrink(const Tensor& x) {
  return map_real("tanhshrink", x, [](Value v) { return v - call(Op::Tanh, v); });
}

Tensor mish(const Tensor& x) {
  return map_floating("mish", x, [](Value v) { return v * call(Op::Tanh, -log_sigmoid(-v)); });
}

Tensor celu(const Tensor& x, double alpha) {
  if (alpha == 0) fail("celu: alpha must not be 0");
  return map_floating("celu", x, [&](Value v) {
    const Value size = scalar_like(v, alpha);
    return exponential_unit(v, size, size);
  });
}

Tensor selu(const Tensor& x) {
  return map_floating("selu", x, [](Value v) {
    const Value height = constant_like(v, 1.6732632423543772);
    return exponential_unit(v, height, one_like(v)) * 1.0507009873554805;
  });
}

Tensor threshold(const Tensor& x, double limit, double value) {
  return map_floating("threshold", x, [&](Value v) {
    return ir::apply(Op::Select, {call(Op::LessEqual, v, scalar_like(v, limit)), scalar_like(v, value), v});
  });
}

Tensor glu(const Tensor& x, std::int64_t dim) {
  return map_floating("glu", x, [&](Value v) {
    const std::int64_t axis = axis_of("glu", v.shape(), dim);
    const std::int64_t half = v.shape()[axis] / 2;
    if (v.shape()[axis] % 2 != 0) fail("glu: cannot halve dimension {} of {}", dim, v.shape());
    const Value gate = call(Op::Sigmoid, slice(v, axis, half, half));
    return slice(v, axis, 0, half) * gate;
  });
}

Tensor prelu(const Tensor& x, const Tensor& weight) {
  return map_floating("prelu", x, [&](Value v) {
    const Value slopes = cast(floating_value("prelu", weight), v.dtype());
    const Shape shape = v.shape();
    Shape aligned = Shape::filled(shape.size(), 1);
    if (shape.size() > 1 && weight.numel() != 1) aligned[1] = shape[1];
    if (slopes.rank() > 1 || weight.numel() != aligned.numel())
      fail("prelu: the weight is {}, and must have one slope, or one for each channel of {}", slopes.shape(), shape);
    return leaky(v, broadcast(reshape(slopes, aligned), shape));
  });
}

Tensor rrelu(const Tensor& x, double lower, double upper, bool training) {
  if (!(lower <= upper)) fail("rrelu: lower {} is above upper {}", lower, upper);
  return map_floating("rrelu", x, [&](Value v) {
    if (!training) return leaky(v, scalar_like(v, (lower + upper) / 2));
    const Value draws = uniform_values(v.shape(), v.dtype());
    const Value above = draws * scalar_like(v, upper - lower);
    return leaky(v, above + scalar_like(v, lower));
  });
}

Tensor softmin(const Tensor& x, std::int64_t dim) {
  return record([&] { return softmax(-x, dim); });
}

}  // namespace warmfuse
