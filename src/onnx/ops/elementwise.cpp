// Arithmetic, logic and activations.

#include <array>

#include "onnx/operator.h"

namespace warmfuse::onnx {
namespace {

using ir::Op;

template <Tensor (*function)(const Tensor&)>
Outputs unary(const Call& c) {
  return function(c[0]);
}

template <Op op>
Outputs primitive(const Call& c) {
  return apply(op, c.value(0));
}

template <Op op>
Outputs binary(const Call& c) {
  return apply(op, c.value(0), c.value(1));
}

template <Op op>
Outputs swapped(const Call& c) {
  return apply(op, c.value(1), c.value(0));
}

template <Op op>
Outputs variadic(const Call& c) {
  Value result = c.value(0);
  for (const Value& next : c.values(1)) result = apply(op, result, next);
  return result;
}

Outputs run_mean(const Call& c) {
  Value total = c.wide(0);
  for (std::size_t i = 1; i < c.size(); ++i) total = total.tensor() + c.wide(i);
  return (total.tensor() / c.size()).to(c[0].dtype());
}

/// Of integers, towards zero.
Value truncated_quotient(const Value& a, const Value& b) {
  const Value zero = Value::of(0, a.dtype());
  const Value is_negative = apply(Op::Xor, apply(Op::Less, a, zero), apply(Op::Less, b, zero));
  const Value is_inexact = converted(apply(Op::Remainder, a, b), DType::Bool);
  return apply(Op::Add, apply(Op::FloorDiv, a, b), converted(apply(Op::And, is_negative, is_inexact), a.dtype()));
}

Outputs run_div(const Call& c) {
  const Value& a = c.value(0);
  return is_floating(a.dtype()) ? apply(Op::Div, a, c.value(1)) : truncated_quotient(a, c.value(1));
}

Outputs run_mod(const Call& c) {
  return c.flag("fmod") ? Value(fmod(c[0], c[1])) : apply(Op::Remainder, c.value(0), c.value(1));
}

Outputs run_pow(const Call& c) {
  const DType dtype = c.value(0).dtype();
  const Value& exponent = c.value(1);
  const Tensor base = !is_floating(dtype) && is_floating(exponent.dtype()) ? c[0].to(DType::Float64) : c.wide(0);
  const std::optional<Scalar> number = exponent.dim() <= base.dim() ? exponent.number() : std::nullopt;
  // `pow` takes a negative power of integers only from a tensor.
  const bool takes_number = number && (is_floating(base.dtype()) || number->real() >= 0);
  return pow(base, takes_number ? Operand(*number) : Operand(c[1].to(base.dtype()))).to(dtype);
}

Outputs run_clip(const Call& c) {
  const auto bound = [&](std::string_view name, std::size_t input) -> std::optional<Operand> {
    if (c.node.attribute(name) != nullptr) return Operand(c.real(name, 0));
    if (!c.has(input)) return std::nullopt;
    const std::optional<Scalar> number = c.value(input).number();
    return number ? Operand(*number) : Operand(c[input]);
  };
  const std::optional<Operand> low = bound("min", 1);
  const std::optional<Operand> high = bound("max", 2);
  return low || high ? Value(clamp(c[0], low, high)) : c.value(0);
}

Outputs run_is_inf(const Call& c) {
  const Tensor x = c[0];
  return isinf(x) & where(x < 0, c.flag("detect_negative", true), c.flag("detect_positive", true));
}

Outputs run_bit_shift(const Call& c) {
  return c.text("direction") == "LEFT" ? bitwise_left_shift(c[0], c[1]) : bitwise_right_shift(c[0], c[1]);
}

Outputs run_shrink(const Call& c) {
  const Tensor x = c[0];
  const double limit = c.real("lambd", 0.5);
  const double bias = c.real("bias", 0);
  return where(x < -limit, x + bias, where(x > limit, x - bias, 0)).to(x.dtype());
}

Tensor gelu_of(const Call& c) {
  return gelu(c[0], c.text("approximate") == "tanh" ? Approximate::Tanh : Approximate::None);
}

Tensor swish_of(const Call& c) {
  const double alpha = c.real("alpha", 1);
  return alpha == 1 ? silu(c[0]) : c[0] * sigmoid(c[0] * alpha);
}

constexpr auto elementwise_table = std::to_array<Operator>({
    {"Abs", primitive<Op::Abs>},
    {"Neg", primitive<Op::Neg>},
    {"Floor", primitive<Op::Floor>},
    {"Sqrt", primitive<Op::Sqrt>},
    {"Ceil", [](const Call& c) -> Outputs { return apply(Op::Neg, apply(Op::Floor, apply(Op::Neg, c.value(0)))); }},
    {"Round", unary<round>},
    {"Sign", [](const Call& c) -> Outputs { return where(isnan(c[0]), c[0], sign(c[0])); }},
    {"Reciprocal", unary<reciprocal>},
    {"Exp", unary<exp>},
    {"Expm1", unary<expm1>},
    {"Log", unary<log>},
    {"Log1p", unary<log1p>},
    {"Sin", unary<sin>},
    {"Cos", unary<cos>},
    {"Tan", unary<tan>},
    {"Asin", unary<asin>},
    {"Acos", unary<acos>},
    {"Atan", unary<atan>},
    {"Sinh", unary<sinh>},
    {"Cosh", unary<cosh>},
    {"Tanh", unary<tanh>},
    {"Asinh", unary<asinh>},
    {"Acosh", unary<acosh>},
    {"Atanh", unary<atanh>},
    {"Erf", unary<erf>},
    {"IsNaN", unary<isnan>},
    {"IsInf", run_is_inf, "detect_negative detect_positive"},

    {"Add", binary<Op::Add>},
    {"Sub", binary<Op::Sub>},
    {"Mul", binary<Op::Mul>},
    {"Div", run_div},
    {"Mod", run_mod, "fmod"},
    {"Pow", run_pow, "", inputs_from(1)},
    {"Max", variadic<Op::Maximum>},
    {"Min", variadic<Op::Minimum>},
    {"Sum", variadic<Op::Add>},
    {"Mean", run_mean},
    {"Clip", run_clip, "min max", inputs_from(1)},

    {"Equal", binary<Op::Equal>},
    {"Less", binary<Op::Less>},
    {"LessOrEqual", binary<Op::LessEqual>},
    {"Greater", swapped<Op::Less>},
    {"GreaterOrEqual", swapped<Op::LessEqual>},
    {"And", binary<Op::And>},
    {"Or", binary<Op::Or>},
    {"Xor", binary<Op::Xor>},
    {"Not", [](const Call& c) -> Outputs { return apply(Op::Xor, c.value(0), Value::of(true, DType::Bool)); }},
    {"BitwiseAnd", binary<Op::And>},
    {"BitwiseOr", binary<Op::Or>},
    {"BitwiseXor", binary<Op::Xor>},
    {"BitwiseNot", unary<bitwise_not>},
    {"BitShift", run_bit_shift, "direction=LEFT|RIGHT"},
    {"Where", [](const Call& c) -> Outputs { return chosen(c.value(0), c.value(1), c.value(2)); }},
    // The other two attributes are for the 8-bit reals.
    {"Cast", [](const Call& c) -> Outputs { return converted(c.value(0), c.dtype("to")); }, "to saturate round_mode"},
    {"CastLike", [](const Call& c) -> Outputs { return converted(c.value(0), c.value(1).dtype()); },
     "saturate round_mode"},

    {"Relu", unary<relu>},
    {"Sigmoid", unary<sigmoid>},
    {"Softsign", unary<softsign>},
    {"Mish", unary<mish>},
    {"HardSwish", unary<hardswish>},
    {"Softplus", [](const Call& c) -> Outputs { return -logsigmoid(-c[0]); }},
    {"LeakyRelu", [](const Call& c) -> Outputs { return leaky_relu(c[0], c.real("alpha", 0.01F)); }, "alpha"},
    {"PRelu", [](const Call& c) -> Outputs { return where(c[0] > 0, c[0], c[0] * c[1]); }},
    {"Elu", [](const Call& c) -> Outputs { return elu(c[0], c.real("alpha", 1)); }, "alpha"},
    {"Celu", [](const Call& c) -> Outputs { return celu(c[0], c.real("alpha", 1)); }, "alpha"},
    {"Selu",
     [](const Call& c) -> Outputs { return elu(c[0], c.real("alpha", 1.67326319F)) * c.real("gamma", 1.05070102F); },
     "alpha gamma"},
    {"ThresholdedRelu", [](const Call& c) -> Outputs { return where(c[0] > c.real("alpha", 1), c[0], 0); }, "alpha"},
    {"HardSigmoid",
     [](const Call& c) -> Outputs { return clamp((c[0] * c.real("alpha", 0.2F)) + c.real("beta", 0.5), 0, 1); },
     "alpha beta"},
    {"Shrink", run_shrink, "bias lambd"},
    {"Gelu", [](const Call& c) -> Outputs { return gelu_of(c); }, "approximate=none|tanh"},
    {"GeGLU", [](const Call& c) -> Outputs { return gelu_of(c) * c[1]; }, "approximate=none|tanh"},
    {"Swish", [](const Call& c) -> Outputs { return swish_of(c); }, "alpha"},
    {"SwiGLU", [](const Call& c) -> Outputs { return swish_of(c) * c[1]; }, "alpha"},
});

}  // namespace

std::span<const Operator> elementwise_operators() { return elementwise_table; }

}  // namespace warmfuse::onnx
