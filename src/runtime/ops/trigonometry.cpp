// The inverse and the hyperbolic functions. As compositions they vectorise, and have derivatives of any order. Where a
// formula has two branches, each gets only operands that it is finite for, or the other's gradient would be NaN.

#include <numbers>

#include "runtime/ops/common.h"
#include "runtime/ops/reals.h"
#include "warmfuse/ops/special.h"

namespace warmfuse {

using namespace ops;

namespace {

/// For |t| <= 1. Halving the angle twice leaves a tangent below 0.2, where each term of the series gains 4.6 bits.
Value small_arc_tangent(Value t) {
  for (int i = 0; i < 2; ++i) t = t / (call(Op::Sqrt, t * t + 1.0) + 1.0);
  const Value square = t * t;
  const int terms = t.dtype() == DType::Float64 ? 12 : 6;
  Value series = constant_like(t, 1.0 / (2 * terms - 1));
  for (int k = terms - 2; k >= 0; --k) series = 1.0 / (2 * k + 1) - square * series;
  return t * series * 4.0;
}

Value angle_of(Value y, Value x) {
  const Value unit_y = unit_of(y);
  const Value unit_x = unit_of(x);
  const Value is_steep = call(Op::Less, call(Op::Abs, x), call(Op::Abs, y));
  const Value lesser = select(is_steep, x, y);
  const Value greater = select(is_steep, y, x);
  // At the origin, and between two infinities, only the signs count.
  const Value is_far = call(Op::And, is_infinite(x), is_infinite(y));
  const Value is_origin = call(Op::And, is_equal(x, 0), is_equal(y, 0));
  const Value numerator = select(is_far, unit_y, select(is_origin, detach(y), lesser));
  const Value angle = small_arc_tangent(numerator / select(call(Op::Or, is_far, is_origin), unit_x, greater));
  const Value flat = select(is_equal(unit_x, -1), angle + unit_y * std::numbers::pi, angle);
  return select(is_steep, unit_y * (std::numbers::pi / 2) - angle, flat);
}

/// sqrt(1 - x * x), accurate near both ends. One root of the product would have NaN for a slope there.
Value other_leg(Value x) {
  const Value falling = call(Op::Sqrt, 1.0 - x);
  return falling * call(Op::Sqrt, x + 1.0);
}

/// Half of `sum(x)`, which is made of exp(x) and exp(-x). Those overflow before the half does, so far from 0, where
/// only one of them counts, a factor of e is taken out.
Value half_of_exponentials(Value x, FunctionRef<Value(Value)> sum) {
  const Value size = call(Op::Abs, x);
  const Value is_far = call(Op::Less, constant_like(x, 64), size);
  const Value half = constant_like(x, 0.5);
  const Value factor = select(is_far, constant_like(x, std::numbers::e / 2), half);
  return sum(select(is_far, x - unit_of(x), x)) * factor;
}

}  // namespace

Tensor atan2(const Operand& y, const Operand& x) {
  return map_reals("atan2", y, x, [](Value rise, Value run) {
    const Value first = without_slope(rise, is_infinite(run));
    return angle_of(first, without_slope(run, is_infinite(rise)));
  });
}

Tensor atan(const Tensor& x) {
  return map_real("atan", x, [](Value v) { return angle_of(v, one_like(v)); });
}

Tensor asin(const Tensor& x) {
  return map_real("asin", autocast_range(x), [](Value v) { return angle_of(v, other_leg(v)); });
}

Tensor acos(const Tensor& x) {
  return map_real("acos", autocast_range(x), [](Value v) { return angle_of(other_leg(v), v); });
}

Tensor sinh(const Tensor& x) {
  return map_real("sinh", autocast_range(x), [](Value v) {
    return half_of_exponentials(v, [](Value a) {
      const Value rising = call(Op::Expm1, a);
      return rising - call(Op::Expm1, -a);
    });
  });
}

Tensor cosh(const Tensor& x) {
  return map_real("cosh", autocast_range(x), [](Value v) {
    return half_of_exponentials(v, [](Value a) {
      const Value rising = call(Op::Exp, a);
      return rising + call(Op::Exp, -a);
    });
  });
}

Tensor asinh(const Tensor& x) {
  return map_real("asinh", x, [](Value v) {
    const Value unit = unit_of(v);
    const auto near = [](Value a) { return call(Op::Log1p, a + a * a / (call(Op::Sqrt, a * a + 1.0) + 1.0)); };
    const auto far = [](Value a) { return call(Op::Log, a) + std::numbers::ln2; };
    return unit * piecewise(v * unit, 0x1p28, near, far);
  });
}

Tensor acosh(const Tensor& x) {
  return map_real("acosh", x, [](Value v) {
    const auto near = [](Value a) {
      return call(Op::Log1p, (a - 1.0) + call(Op::Sqrt, a - 1.0) * call(Op::Sqrt, a + 1.0));
    };
    const auto far = [](Value a) { return call(Op::Log, a) + std::numbers::ln2; };
    const Value is_mirrored = call(Op::LessEqual, v, constant_like(v, -1));
    return with_slope(v, is_mirrored, real_power(v * v - 1.0, -0.5),
                      [&](Value a) { return piecewise(a, 0x1p28, near, far); });
  });
}

Tensor atanh(const Tensor& x) {
  return map_real("atanh", x, [](Value v) {
    const Value rising = call(Op::Log1p, v);
    return (rising - call(Op::Log1p, -v)) * 0.5;
  });
}

Tensor sinc(const Tensor& x) {
  return map_real("sinc", x, [](Value v) {
    // Near 0 the quotient's derivative would cancel.
    const auto near = [](Value a) {
      Value series = one_like(a);
      for (int k = 10; k > 0; k -= 2) series = 1.0 - series * (a * a) * (1.0 / (k * (k + 1)));
      return series;
    };
    return piecewise(v * unit_of(v) * std::numbers::pi, 0.25, near, [](Value a) { return call(Op::Sin, a) / a; });
  });
}

Tensor deg2rad(const Tensor& x) {
  return map_real("deg2rad", x, [](Value v) { return v * (std::numbers::pi / 180); });
}

Tensor rad2deg(const Tensor& x) {
  return map_real("rad2deg", x, [](Value v) { return v * (180 / std::numbers::pi); });
}

}  // namespace warmfuse
