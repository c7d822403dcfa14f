#include <cmath>
#include <utility>

#include "runtime/ops/common.h"
#include "warmfuse/autocast.h"
#include "warmfuse/ops/elementwise.h"

namespace warmfuse {

using namespace ops;

namespace {

/// `operand`, ready for arithmetic whose result is `joint`. It is not rounded to a 16-bit dtype on the way.
Value widened_operand(std::string_view op, const Operand& operand, const Joint& joint) {
  return operand_value(op, operand, widened(joint.dtype), joint.shape);
}

Tensor binary(std::string_view op, const Operand& a, const Operand& b, const Joint& joint,
              FunctionRef<Value(Value, Value)> function) {
  return compute([&] {
    const Value x = widened_operand(op, a, joint);
    const Value y = widened_operand(op, b, joint);
    return cast(function(x, y), joint.dtype);
  });
}

/// One primitive for numbers, and another for bool.
Tensor binary(std::string_view op, const Operand& a, const Operand& b, Op on_numbers, Op on_bool) {
  const Joint joint = join(op, {&a, &b});
  const Op primitive = joint.dtype == DType::Bool ? on_bool : on_numbers;
  return binary(op, a, b, joint, [&](Value x, Value y) { return call(primitive, x, y); });
}

Joint join_numbers(std::string_view op, const Operand& a, const Operand& b) {
  const Joint joint = join(op, {&a, &b});
  if (joint.dtype == DType::Bool) fail("{}: is not defined on bool; convert an operand with to()", op);
  return joint;
}

/// Divides integers, refusing a divisor of 0: at once if it is a number, else when the program runs.
Tensor divide_integers(std::string_view op, Op primitive, const Operand& a, const Operand& b, const Joint& joint) {
  return compute([&] {
    const Value x = operand_value(op, a, joint.dtype, joint.shape);
    const Value y = operand_value(op, b, joint.dtype, joint.shape);
    if (!b.is_tensor() && b.scalar().integer() == 0) fail("{}: integer division by zero", op);
    // A number may still wrap to 0 in a narrow dtype.
    const bool known = !b.is_tensor() && std::abs(b.scalar().real()) < 256;
    return call(primitive, x, known ? y : check_divisor(ir::intern(op), y));
  });
}

/// Goes by the remainder, because floor(a / b) is wrong where the quotient rounds up: 1 by 0.1 is 9.
Value floor_divide_reals(Value a, Value b) {
  const Value quotient = a / b;
  const Value left = call(Op::Remainder, a, b);
  Value whole = call(Op::Round, (a - left) / b);
  whole = select(is_equal(whole, 0), quotient * 0.0, whole);
  whole = select(is_infinite(left), constant_like(a, -1), whole);
  return select(is_equal(b, 0), quotient, whole);
}

/// Squares and multiplies, over the bits of an exponent that is known now.
Value integer_power(Value base, std::int64_t exponent) {
  Value result = one_like(base);
  for (; exponent != 0; exponent /= 2) {
    if (exponent % 2 != 0) result = result * base;
    base = base * base;
  }
  return result;
}

/// The same over all bits of the dtype. A negative power truncates to 0, unless the base is 1 or -1.
Value integer_power(Value base, Value exponent) {
  const Value is_unit = is_equal(call(Op::Abs, base), 1);
  const std::int64_t bits = base.dtype() == DType::UInt8 ? 8 : 8 * size_of(base.dtype()) - 1;
  Value result = one_like(base);
  for (std::int64_t bit = 0; bit < bits; ++bit) {
    const Value is_set = truth(call(Op::And, exponent, constant_like(exponent, std::int64_t{1} << bit)));
    result = select(is_set, result * base, result);
    base = base * base;
  }
  const Value is_whole = call(Op::Or, is_unit, call(Op::LessEqual, zero_like(exponent), exponent));
  return select(is_whole, result, zero_like(result));
}

/// Applies one bound, by Maximum or Minimum. As in PyTorch, a value that lies on the bound shares its gradient with
/// a tensor; beside a number it gets none, and neither does NaN.
Value apply_bound(std::string_view op, Op which, Value x, const Operand& limit, const Joint& joint) {
  const Value bound = widened_operand(op, limit, joint);
  if (limit.is_tensor()) return call(which, x, bound);
  if (std::isnan(limit.scalar().real())) return select(is_nan(bound), bound, x);
  check_fits(op, limit.scalar(), joint.dtype);
  const auto [low, high] = which == Op::Maximum ? std::pair(bound, x) : std::pair(x, bound);
  const Value held = select(call(Op::LessEqual, high, low), bound, detach(x));
  return x.node().tracked ? select(call(Op::Less, low, high), x, held) : held;
}

/// Between two tensors. Where they are equal, or anything is NaN, PyTorch gives an operand all or none of the gradient.
Value apply_bounds(Value x, Value low, Value high) {
  const Value within = call(Op::Minimum, call(Op::Maximum, x, low), high);
  if (!within.node().tracked) return within;
  const Value is_below = call(Op::Less, x, low);
  const Value is_above = call(Op::Less, high, x);
  const Value pinched = select(is_above, high, select(is_below, low, x));
  const Value number = select(call(Op::Equal, low, high), pinched, within);
  const Value zero = zero_like(x);
  const Value inside = select(call(Op::Or, is_below, is_above), zero, x);
  const Value crossed = inside + select(call(Op::Less, high, low), high, zero);
  const Value not_a_number = crossed + detach(within);
  return select(is_nan(within), not_a_number, number);
}

Tensor clamp_between(std::string_view op, const Operand& x, const Operand* min, const Operand* max) {
  const Joint joint = join(op, {&x, min, max});
  if (joint.dtype == DType::Bool) fail("{}: is not defined on bool; convert the tensor with to()", op);
  return compute([&] {
    Value v = widened_operand(op, x, joint);
    if (min != nullptr && max != nullptr && min->is_tensor() && max->is_tensor()) {
      const Value low = widened_operand(op, *min, joint);
      return cast(apply_bounds(v, low, widened_operand(op, *max, joint)), joint.dtype);
    }
    if (min != nullptr) v = apply_bound(op, Op::Maximum, v, *min, joint);
    if (max != nullptr) v = apply_bound(op, Op::Minimum, v, *max, joint);
    return cast(v, joint.dtype);
  });
}

}  // namespace

Value ops::real_power(Value x, double exponent) {
  if (exponent == 0) return flat_in(x, one_like(x));
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 4) return real_power(x * x, 2);
  if (exponent == 0.5) return call(Op::Sqrt, x);
  if (exponent == -2) return real_power(1.0 / x, 2);  // The other order has NaN for a gradient at 0 and at infinity.
  if (exponent == -0.5 || exponent == -1) return 1.0 / real_power(x, -exponent);
  return call(Op::Pow, x, scalar_like(x, exponent));
}

DType result_type(const Operand& a, const Operand& b) { return join("result_type", {&a, &b}).dtype; }

Tensor add(const Operand& a, const Operand& b) { return binary("add", a, b, Op::Add, Op::Or); }

Tensor sub(const Operand& a, const Operand& b) {
  return binary("sub", a, b, join_numbers("sub", a, b), [](Value x, Value y) { return x - y; });
}

Tensor mul(const Operand& a, const Operand& b) { return binary("mul", a, b, Op::Mul, Op::And); }

Tensor div(const Operand& a, const Operand& b) {
  Joint joint = join("div", {&a, &b});
  joint.dtype = floating_or_default(joint.dtype);
  return binary("div", a, b, joint, [](Value x, Value y) { return x / y; });
}

Tensor floor_divide(const Operand& a, const Operand& b) {
  const Joint joint = join_numbers("floor_divide", a, b);
  if (!is_floating(joint.dtype)) return divide_integers("floor_divide", Op::FloorDiv, a, b, joint);
  return binary("floor_divide", a, b, joint, [](Value x, Value y) { return detach(floor_divide_reals(x, y)); });
}

Tensor remainder(const Operand& a, const Operand& b) {
  const Joint joint = join_numbers("remainder", a, b);
  if (!is_floating(joint.dtype)) return divide_integers("remainder", Op::Remainder, a, b, joint);
  return binary("remainder", a, b, joint, [](Value x, Value y) { return call(Op::Remainder, x, y); });
}

Tensor pow(const Operand& base, const Operand& exponent) {
  Joint joint = join_numbers("pow", base, exponent);
  if (autocast_dtype() == DType::Float16 && joint.dtype == DType::Float16) joint.dtype = DType::Float32;
  const bool real = is_floating(joint.dtype);
  if (exponent.is_tensor()) {
    return binary("pow", base, exponent, joint,
                  [&](Value x, Value y) { return real ? call(Op::Pow, x, y) : integer_power(x, y); });
  }
  const Scalar power = exponent.scalar();
  if (!real && power.integer() < 0) fail("pow: cannot raise integers to the negative power {}", power.integer());
  return compute([&] {
    const Value x = widened_operand("pow", base, joint);
    return cast(real ? real_power(x, power.real()) : integer_power(x, power.integer()), joint.dtype);
  });
}

Tensor maximum(const Operand& a, const Operand& b) { return binary("maximum", a, b, Op::Maximum, Op::Or); }

Tensor minimum(const Operand& a, const Operand& b) { return binary("minimum", a, b, Op::Minimum, Op::And); }

Tensor clamp(const Tensor& x, const std::optional<Operand>& min, const std::optional<Operand>& max) {
  if (!min && !max) fail("clamp: needs a min, a max or both");
  return clamp_between("clamp", x, min ? &*min : nullptr, max ? &*max : nullptr);
}

Tensor clamp_min(const Tensor& x, const Operand& min) { return clamp_between("clamp_min", x, &min, nullptr); }

Tensor clamp_max(const Tensor& x, const Operand& max) { return clamp_between("clamp_max", x, nullptr, &max); }

Tensor lerp(const Tensor& start, const Tensor& end, const Operand& weight) {
  const Operand from = start;
  const Operand to = end;
  Joint joint = join("lerp", {&from, &to, &weight});
  joint.dtype = floating_or_default(joint.dtype);
  return binary("lerp", from, to, joint, [&](Value a, Value b) {
    const Value w = widened_operand("lerp", weight, joint);
    const Value distance = b - a;
    // Counting from the nearer end makes both ends exact.
    const Value size = call(Op::Abs, w);
    const Value is_early = call(Op::Less, size, constant_like(w, 0.5));
    const Value nearer = select(is_early, a, b);
    return nearer + select(is_early, w, w - 1.0) * distance;
  });
}

}  // namespace warmfuse
