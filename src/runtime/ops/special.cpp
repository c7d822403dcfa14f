#include "warmfuse/ops/special.h"

#include <cmath>

#include "runtime/ops/common.h"
#include "runtime/ops/lines.h"
#include "runtime/ops/reals.h"
#include "warmfuse/ops/creation.h"
#include "warmfuse/ops/elementwise.h"

namespace warmfuse {

using namespace ops;

namespace {

Value below_zero(Value x) { return call(Op::Less, x, zero_like(x)); }

/// Applies `function` to both operands in `wide`, and gives a result of `dtype`.
Tensor map_pair(std::string_view op, const Operand& a, const Operand& b, DType wide, DType dtype,
                FunctionRef<Value(Value, Value)> function) {
  const Shape shape = join(op, {&a, &b}).shape;
  return compute([&] {
    const Value x = operand_value(op, a, wide, shape);
    const Value y = operand_value(op, b, wide, shape);
    return cast(function(x, y), dtype);
  });
}

/// The same in the operands' joint dtype, which the result keeps.
Tensor map_numbers(std::string_view op, const Operand& a, const Operand& b, FunctionRef<Value(Value, Value)> function) {
  const DType dtype = join(op, {&a, &b}).dtype;
  return map_pair(op, a, b, dtype == DType::Bool ? DType::UInt8 : widened(dtype), dtype, function);
}

/// As in PyTorch, the gradient is that of `maximum` or `minimum`, at ties and at NaN too.
Tensor extreme_of_numbers(std::string_view op, Op which, const Operand& a, const Operand& b) {
  return map_numbers(op, a, b, [&](Value x, Value y) {
    const Value extreme = call(which, x, y);
    const Value of_numbers = select(is_nan(x), y, extreme);
    return with_gradient_of(extreme, select(is_nan(y), x, of_numbers));
  });
}

/// `shift` gets the operand, 2 to the power of the count, and whether the count is from 0 to 63.
Tensor shifted(std::string_view op, const Operand& a, const Operand& b, FunctionRef<Value(Value, Value, Value)> shift) {
  const DType dtype = join(op, {&a, &b}).dtype;
  if (category(dtype) != 1) fail("{}: needs integers, got {}", op, dtype);
  return map_pair(op, a, b, DType::Int64, dtype, [&](Value x, Value count) {
    Value power = one_like(x);
    for (int bit = 1; bit < 64; bit *= 2) {
      const Value is_set = truth(call(Op::And, count, constant_like(count, bit)));
      power = select(is_set, power * constant_like(power, std::int64_t{1} << bit), power);
    }
    const Value is_within = call(Op::And, negation(below_zero(count)), call(Op::Less, count, constant_like(count, 64)));
    return shift(x, power, is_within);
  });
}

Tensor test_real(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> test) {
  return compute([&] {
    const Value v = value_of(op, x);
    return test(cast(v, widened(floating_or_default(v.dtype()))));
  });
}

}  // namespace

Tensor ops::map_reals(std::string_view op, const Operand& a, const Operand& b,
                      FunctionRef<Value(Value, Value)> function) {
  const DType dtype = floating_or_default(join(op, {&a, &b}).dtype);
  return map_pair(op, a, b, widened(dtype), dtype, function);
}

Value ops::unit_of(Value x) {
  x = detach(x);
  const Value is_negative = below_zero(x);
  return select(call(Op::Or, is_negative, below_zero(1.0 / x)), constant_like(x, -1), one_like(x));
}

Value ops::piecewise(Value x, double border, FunctionRef<Value(Value)> below, FunctionRef<Value(Value)> above) {
  const Value limit = constant_like(x, border);
  const Value is_below = call(Op::Less, x, limit);
  const Value low = below(select(is_below, x, limit));
  return select(is_below, low, above(select(is_below, limit, x)));
}

Value ops::with_gradient_of(Value carrier, Value value) {
  return builder().tracking && carrier.node().tracked ? graft(value, carrier) : value;
}

Value ops::with_slope(Value x, Value at, Value slope, FunctionRef<Value(Value)> function) {
  if (!builder().tracking || !x.node().tracked) return function(x);
  const Value result = function(select(at, detach(x), x));
  const Value there = select(at, x, zero_like(x));
  return graft(result, result + there * select(at, detach(slope), zero_like(x)));
}

Value ops::without_slope(Value x, Value at) {
  return with_gradient_of(x * select(at, constant_like(x, std::nan("")), one_like(x)), x);
}

Tensor logit(const Tensor& x, std::optional<double> eps) {
  return map_real("logit", x, [&](Value v) {
    if (eps && *eps >= 0) {
      const Value low = scalar_like(v, *eps);
      const Value high = 1.0 - low;
      v = select(call(Op::Less, v, low), low, select(call(Op::Less, high, v), high, v));
    }
    v = without_slope(v, call(Op::Or, below_zero(v), below_zero(1.0 - v)));
    // The quotient is accurate near 0.5, but its derivative is NaN at both ends.
    const Value is_central = call(Op::Less, call(Op::Abs, v - 0.5), constant_like(v, 0.25));
    const Value central = select(is_central, v, constant_like(v, 0.5));
    const Value logarithm = call(Op::Log, v + 0.0);  // The sum makes 0 of -0, whose slope would be -inf.
    return select(is_central, call(Op::Log, central / (1.0 - central)), logarithm - call(Op::Log1p, -v));
  });
}

Tensor hypot(const Operand& a, const Operand& b) {
  return map_reals("hypot", a, b, [](Value x, Value y) {
    // Scaling by a power of two is exact.
    const double step = x.dtype() == DType::Float64 ? 0x1p600 : 0x1p90;
    const double reach = x.dtype() == DType::Float64 ? 0x1p500 : 0x1p50;
    const Value largest = detach(call(Op::Maximum, call(Op::Abs, x), call(Op::Abs, y)));
    const Value up = select(call(Op::Less, largest, constant_like(x, 1 / reach)), constant_like(x, step), one_like(x));
    const Value scale = select(call(Op::Less, constant_like(x, reach), largest), constant_like(x, 1 / step), up);
    const Value first = real_power(x * scale, 2);
    const Value length = call(Op::Sqrt, first + real_power(y * scale, 2)) / scale;
    return select(call(Op::Or, is_infinite(x), is_infinite(y)), constant_like(x, infinity), length);
  });
}

Tensor logaddexp(const Operand& a, const Operand& b) {
  return map_reals("logaddexp", a, b, [](Value x, Value y) {
    const Value has_no_gap = is_nan(x - y);
    const Value first = without_slope(x, has_no_gap);
    return log_add_exp(first, without_slope(y, has_no_gap));
  });
}

Tensor xlogy(const Operand& x, const Operand& y) {
  return map_reals("xlogy", x, y, [](Value factor, Value v) {
    const Value vanishes = is_equal(factor, 0);
    const Value has_no_logarithm = call(Op::Or, call(Op::LessEqual, v, zero_like(v)), is_infinite(v));
    v = without_slope(v, call(Op::And, vanishes, is_equal(v, 0)));
    const Value logarithm = call(Op::Log, select(call(Op::And, vanishes, has_no_logarithm), one_like(v), v));
    const Value is_steep = call(Op::And, vanishes, is_equal(v, infinity));
    return with_slope(factor, is_steep, v, [&](Value times) { return times * logarithm; });
  });
}

Tensor copysign(const Operand& a, const Operand& b) {
  return map_reals("copysign", a, b, [](Value x, Value y) {
    const Value size = call(Op::Abs, without_slope(x, negation(is_finite(x))));
    return flat_in(y, size * unit_of(y));
  });
}

Tensor frac(const Tensor& x) {
  if (shape_of("frac", x); !is_floating(x.dtype())) fail("frac: needs a floating-point tensor, got {}", x.dtype());
  return record([&] { return x - trunc(x); });
}

Tensor fmod(const Operand& a, const Operand& b) {
  return map_numbers("fmod", a, b, [](Value x, Value y) {
    const Value signs_differ = call(Op::Xor, below_zero(x), below_zero(y));
    // With the signs made equal, the floored remainder is the truncated one.
    const auto truncated = [&](Value by) { return call(Op::Remainder, x, select(signs_differ, -by, by)); };
    if (is_floating(x.dtype())) {
      const Value is_endless = is_infinite(x);
      return with_slope(y, is_endless, -x / y, truncated);
    }
    const Value floored = call(Op::Remainder, x, check_divisor(ir::intern("fmod"), y));
    return select(call(Op::And, signs_differ, truth(floored)), floored - y, floored);
  });
}

Tensor fmax(const Operand& a, const Operand& b) { return extreme_of_numbers("fmax", Op::Maximum, a, b); }

Tensor fmin(const Operand& a, const Operand& b) { return extreme_of_numbers("fmin", Op::Minimum, a, b); }

Tensor heaviside(const Operand& x, const Operand& at_zero) {
  return map_numbers("heaviside", x, at_zero, [](Value v, Value middle) {
    return select(is_equal(v, 0), middle, cast(call(Op::Less, zero_like(v), v), middle.dtype()));
  });
}

Tensor bitwise_left_shift(const Operand& a, const Operand& b) {
  return shifted("bitwise_left_shift", a, b,
                 [](Value x, Value power, Value is_within) { return select(is_within, x * power, zero_like(x)); });
}

Tensor bitwise_right_shift(const Operand& a, const Operand& b) {
  return shifted("bitwise_right_shift", a, b, [](Value x, Value power, Value is_within) {
    const Value leaves_bits = call(Op::And, is_within, negation(below_zero(power)));  // 2^63 has wrapped.
    return select(leaves_bits, call(Op::FloorDiv, x, power), -cast(below_zero(x), DType::Int64));
  });
}

Tensor nan_to_num(const Tensor& x, double nan, std::optional<double> posinf, std::optional<double> neginf) {
  return compute([&] {
    const Value v = value_of("nan_to_num", x);
    if (!is_floating(v.dtype())) return v;
    const FloatInfo limits = finfo(v.dtype());
    const Value wide = widen(v);
    const Value low = select(is_equal(wide, -infinity), scalar_like(v, neginf.value_or(limits.min)), v);
    const Value high = select(is_equal(wide, infinity), scalar_like(v, posinf.value_or(limits.max)), low);
    return select(is_nan(wide), scalar_like(v, nan), high);
  });
}

Tensor signbit(const Tensor& x) {
  return test_real("signbit", x, [](Value v) { return below_zero(unit_of(v)); });
}

Tensor isposinf(const Tensor& x) {
  return test_real("isposinf", x, [](Value v) { return is_equal(v, infinity); });
}

Tensor isneginf(const Tensor& x) {
  return test_real("isneginf", x, [](Value v) { return is_equal(v, -infinity); });
}

}  // namespace warmfuse
