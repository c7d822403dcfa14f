#include <cmath>

#include "runtime/ops/common.h"
#include "warmfuse/ops/elementwise.h"

namespace warmfuse {

using namespace ops;

namespace {

Tensor primitive(std::string_view op, const Tensor& x, Op function) {
  return map_real(op, x, [&](Value v) { return call(function, v); });
}

/// Applies an elementwise function that keeps the dtype, which may be any but bool.
Tensor map_number(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function) {
  return compute([&] { return cast(function(widen(number_value(op, x))), x.dtype()); });
}

/// Integers are whole already.
Tensor map_to_whole(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function) {
  return map_number(op, x, [&](Value v) { return is_floating(v.dtype()) ? function(v) : v; });
}

Value round_up(Value x) { return -call(Op::Floor, -x); }

Value is_negative(Value x) { return call(Op::Less, x, zero_like(x)); }

/// A power of the base gives a whole number, which `floor` and `ceil` then keep. The quotient alone may just miss it.
Tensor logarithm(std::string_view op, const Tensor& x, double base) {
  return map_real(op, autocast_range(x), [&](Value v) {
    const Value quotient = call(Op::Log, v) / constant_like(v, std::log(base));
    const Value whole = call(Op::Round, quotient);
    const Value is_power = is_equal(v / call(Op::Pow, constant_like(v, base), whole), 1);
    return quotient + detach(select(is_power, whole - quotient, zero_like(v)));
  });
}

}  // namespace

Tensor to(const Tensor& x, DType dtype) {
  if (x.defined() && x.dtype() == dtype) return x;
  return compute([&] { return cast(value_of("to", x), dtype); });
}

Tensor neg(const Tensor& x) {
  return map_number("neg", x, [](Value v) { return -v; });
}

Tensor abs(const Tensor& x) {
  return map_number("abs", x, [](Value v) { return call(Op::Abs, v); });
}

Tensor square(const Tensor& x) {
  return map_number("square", autocast_range(x), [](Value v) { return v * v; });
}

Tensor sign(const Tensor& x) {
  return map_number("sign", x, [](Value v) {
    const Value positive = cast(call(Op::Less, zero_like(v), v), v.dtype());
    return flat_in(v, positive - cast(is_negative(v), positive.dtype()));
  });
}

Tensor floor(const Tensor& x) {
  return map_to_whole("floor", x, [](Value v) { return call(Op::Floor, v); });
}

Tensor ceil(const Tensor& x) {
  return map_to_whole("ceil", x, [](Value v) { return round_up(v); });
}

Tensor round(const Tensor& x) {
  return map_to_whole("round", x, [](Value v) { return call(Op::Round, v); });
}

Tensor trunc(const Tensor& x) {
  return map_to_whole("trunc", x, [](Value v) { return select(is_negative(v), round_up(v), call(Op::Floor, v)); });
}

Tensor reciprocal(const Tensor& x) {
  return map_real("reciprocal", autocast_range(x), [](Value v) { return 1.0 / v; });
}

Tensor rsqrt(const Tensor& x) {
  return map_real("rsqrt", autocast_range(x), [](Value v) { return 1.0 / call(Op::Sqrt, v); });
}

Tensor exp2(const Tensor& x) {
  return map_real("exp2", x, [](Value v) { return call(Op::Pow, constant_like(v, 2), v); });
}

Tensor log2(const Tensor& x) { return logarithm("log2", x, 2); }

Tensor log10(const Tensor& x) { return logarithm("log10", x, 10); }

Tensor tan(const Tensor& x) {
  return map_real("tan", autocast_range(x), [](Value v) { return call(Op::Sin, v) / call(Op::Cos, v); });
}

Tensor sqrt(const Tensor& x) { return primitive("sqrt", x, Op::Sqrt); }
Tensor exp(const Tensor& x) { return primitive("exp", autocast_range(x), Op::Exp); }
Tensor expm1(const Tensor& x) { return primitive("expm1", autocast_range(x), Op::Expm1); }
Tensor log(const Tensor& x) { return primitive("log", autocast_range(x), Op::Log); }
Tensor log1p(const Tensor& x) { return primitive("log1p", autocast_range(x), Op::Log1p); }
Tensor sin(const Tensor& x) { return primitive("sin", x, Op::Sin); }
Tensor cos(const Tensor& x) { return primitive("cos", x, Op::Cos); }
Tensor tanh(const Tensor& x) { return primitive("tanh", x, Op::Tanh); }
Tensor sigmoid(const Tensor& x) { return primitive("sigmoid", x, Op::Sigmoid); }
Tensor erf(const Tensor& x) { return primitive("erf", x, Op::Erf); }

}  // namespace warmfuse
