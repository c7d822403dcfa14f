// The oracle's formulas for single elements. Reals are computed in double and rounded once; integers wrap.

#include <algorithm>
#include <cmath>

#include "ir/oracle.h"
#include "support/error.h"

namespace warmfuse::ir {
namespace {

[[noreturn]] void refuse(Op op, std::string_view operands) {
  internal_error("oracle: {} has no formula for {}", info(op).name, operands);
}

/// Turns the remainder of a truncating division into that of a flooring one.
template <class T>
T with_sign_of_divisor(T remainder, T divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

/// `b` is ignored by unary ops.
Scalar real_formula(Op op, double a, double b) {
  switch (op) {
    case Op::Neg: return -a;
    case Op::Abs: return std::abs(a);
    case Op::Floor: return std::floor(a);
    case Op::Round: return std::nearbyint(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Exp: return std::exp(a);
    case Op::Expm1: return std::expm1(a);
    case Op::Log: return std::log(a);
    case Op::Log1p: return std::log1p(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Sigmoid: return a < 0 ? std::exp(a) / (1 + std::exp(a)) : 1 / (1 + std::exp(-a));
    case Op::Erf: return std::erf(a);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Remainder: return with_sign_of_divisor(std::fmod(a, b), b);
    case Op::Pow: return std::pow(a, b);
    case Op::Maximum: return std::isnan(b) || b > a ? b : a;
    case Op::Minimum: return std::isnan(b) || b < a ? b : a;
    case Op::Equal: return a == b;
    case Op::Less: return a < b;
    case Op::LessEqual: return a <= b;
    default: refuse(op, "reals");
  }
}

Scalar floor_divide(std::int64_t a, std::int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return 0 - static_cast<std::uint64_t>(a);
  return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

Scalar integer_formula(Op op, std::int64_t a, std::int64_t b) {
  const auto wrapping_a = static_cast<std::uint64_t>(a);
  const auto wrapping_b = static_cast<std::uint64_t>(b);
  switch (op) {
    case Op::Neg: return 0 - wrapping_a;
    case Op::Abs: return a < 0 ? 0 - wrapping_a : wrapping_a;
    case Op::Add: return wrapping_a + wrapping_b;
    case Op::Sub: return wrapping_a - wrapping_b;
    case Op::Mul: return wrapping_a * wrapping_b;
    case Op::FloorDiv: return floor_divide(a, b);
    case Op::Remainder: return b == 0 || b == -1 ? 0 : with_sign_of_divisor(a % b, b);
    case Op::Maximum: return std::max(a, b);
    case Op::Minimum: return std::min(a, b);
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Equal: return a == b;
    case Op::Less: return a < b;
    case Op::LessEqual: return a <= b;
    default: refuse(op, "integers");
  }
}

}  // namespace

Bits evaluate_element(Op op, DType result, DType operand, std::span<const Bits> operands) {
  if (op == Op::Copy) return operands[0];
  if (op == Op::Select) return operands[0] != 0 ? operands[1] : operands[2];
  const Scalar a = decode(operands.front(), operand);
  if (op == Op::Cast) return encode(a, result);
  const Scalar b = decode(operands.back(), operand);
  if (is_floating(operand)) return encode(real_formula(op, a.real(), b.real()), result);
  return encode(integer_formula(op, a.integer(), b.integer()), result);
}

}  // namespace warmfuse::ir
