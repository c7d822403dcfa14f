#include "codegen/cuda/elements.h"

#include <fmt/ranges.h>

#include "support/error.h"

namespace warmfuse::codegen::cuda {
namespace {

using ir::Op;

std::string convert(const std::string& x, DType to, DType from) {
  if (to == DType::Bool) return fmt::format("({} != 0)", x);
  if (is_floating(from) && !is_floating(to)) return fmt::format("({})truncate({})", value_type(to), x);
  return fmt::format("({}){}", value_type(to), x);
}

std::string unrounded(Op op, DType result, DType dtype, std::span<const std::string> args) {
  const std::string& a = args.front();
  const std::string& b = args.back();
  const bool real = is_floating(dtype);
  const auto call = [&](std::string_view name) { return fmt::format("{}({})", name, fmt::join(args, ", ")); };
  const auto maths = [&](std::string_view name) {
    return call(fmt::format("{}{}", name, dtype == DType::Float64 ? "" : "f"));
  };
  const auto infix = [&](std::string_view sign) { return fmt::format("({} {} {})", a, sign, b); };
  const auto bitwise = [&](std::string_view sign) { return fmt::format("({}){}", value_type(dtype), infix(sign)); };
  // Signed overflow is undefined in C++, and integers must wrap.
  const auto wrapping = [&](std::string_view left, std::string_view sign) {
    const std::string_view wide = dtype == DType::Int64 ? "u64" : "u32";
    return fmt::format("({})(({}){} {} ({}){})", value_type(dtype), wide, left, sign, wide, b);
  };
  switch (op) {
    case Op::Copy: return a;
    case Op::Cast: return convert(a, result, dtype);
    case Op::Neg: return real ? fmt::format("(-{})", a) : wrapping("0", "-");
    case Op::Abs:
      return real                    ? maths("fabs")
             : dtype == DType::UInt8 ? a
                                     : fmt::format("({0} < 0 ? {1} : {0})", a, wrapping("0", "-"));
    case Op::Round: return maths("rint");
    case Op::Sin: return dtype == DType::Float64 ? call("sin") : fmt::format("wave({}, false)", a);
    case Op::Cos: return dtype == DType::Float64 ? call("cos") : fmt::format("wave({}, true)", a);
    case Op::Sigmoid: return call("sigmoid");
    case Op::Add: return real ? infix("+") : wrapping(a, "+");
    case Op::Sub: return real ? infix("-") : wrapping(a, "-");
    case Op::Mul: return real ? infix("*") : wrapping(a, "*");
    case Op::Div: return infix("/");
    case Op::FloorDiv: return call("floor_divide");
    case Op::Remainder: return real ? fmt::format("with_sign_of({}, {})", maths("fmod"), b) : call("modulo");
    case Op::Maximum: return call("maximum");
    case Op::Minimum: return call("minimum");
    case Op::And: return bitwise("&");
    case Op::Or: return bitwise("|");
    case Op::Xor: return bitwise("^");
    case Op::Equal: return infix("==");
    case Op::Less: return infix("<");
    case Op::LessEqual: return infix("<=");
    case Op::Select: return fmt::format("({} ? {} : {})", a, args[1], b);
    default: break;
  }
  if (kind(op) != ir::OpKind::Elementwise) internal_error("{} is not an elementwise op", ir::info(op).name);
  return maths(ir::info(op).name);  // The C library's function of that name.
}

}  // namespace

std::string_view value_type(DType dtype) {
  switch (dtype) {
    case DType::Bool: return "bool";
    case DType::UInt8: return "u8";
    case DType::Int32: return "int";
    case DType::Int64: return "i64";
    case DType::Float16:
    case DType::BFloat16:
    case DType::Float32: return "float";
    case DType::Float64: return "double";
  }
  internal_error("unknown dtype");
}

std::string_view memory_type(DType dtype) {
  return is_half(dtype) ? "u16" : dtype == DType::Bool ? "u8" : value_type(dtype);
}

std::string from_memory(std::string_view element, DType dtype) {
  if (is_half(dtype)) return fmt::format("from_{}({})", dtype, element);
  return dtype == DType::Bool ? fmt::format("({} != 0)", element) : std::string(element);
}

std::string to_memory(std::string_view value, DType dtype) {
  // The value is rounded already, so a bfloat16 is its upper half.
  if (dtype == DType::BFloat16) return fmt::format("(u16)(__float_as_uint({}) >> 16)", value);
  return dtype == DType::Float16 ? fmt::format("to_f16({})", value) : std::string(value);
}

std::string literal(Bits bits, DType dtype) {
  if (dtype == DType::Float64) return fmt::format("__longlong_as_double((i64){:#x}ull)", bits);
  if (!is_floating(dtype)) return fmt::format("({}){:#x}ull", value_type(dtype), bits);
  return fmt::format("__uint_as_float({:#x}u)", is_half(dtype) ? encode(decode(bits, dtype), DType::Float32) : bits);
}

std::string elementwise(Op op, DType result, DType operand, std::span<const std::string> args) {
  const std::string value = unrounded(op, result, operand, args);
  return is_half(result) && op != Op::Select ? fmt::format("from_{0}(to_{0}({1}))", result, value) : value;
}

}  // namespace warmfuse::codegen::cuda
