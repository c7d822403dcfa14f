#include "codegen/cpu/emitter.h"
#include "codegen/cpu/vector_math.h"
#include "ir/random.h"
#include "support/error.h"

namespace warmfuse::codegen::cpu {
namespace {

using ir::Op;
using llvm::Value;

bool is_signed(DType dtype) { return dtype == DType::Int32 || dtype == DType::Int64; }

Value* like(Value* value, std::int64_t number) {
  return llvm::ConstantInt::get(value->getType(), static_cast<std::uint64_t>(number), true);
}

Value* less(Emitter& emit, DType dtype, Value* a, Value* b) {
  if (is_floating(dtype)) return emit.CreateFCmpOLT(a, b);
  return is_signed(dtype) ? emit.CreateICmpSLT(a, b) : emit.CreateICmpULT(a, b);
}

/// `b` where it wins or is NaN. A NaN in `a` stays, as it never loses a comparison.
Value* extreme(Emitter& emit, DType dtype, Value* b_wins, Value* a, Value* b) {
  Value* const winner = emit.CreateSelect(b_wins, b, a);
  return is_floating(dtype) ? emit.CreateSelect(emit.CreateFCmpUNO(b, b), b, winner) : winner;
}

Value* convert(Emitter& emit, DType to, DType from, Value* x) {
  llvm::VectorType* const type = emit.vector_type(to, lanes_of(x));
  if (to == DType::Bool) {
    return is_floating(from) ? emit.CreateFCmpUNE(x, emit.constant(0, from, lanes_of(x))) : emit.CreateIsNotNull(x);
  }
  if (is_floating(from) && is_floating(to)) return emit.CreateFPCast(x, type);
  if (is_floating(to)) return is_signed(from) ? emit.CreateSIToFP(x, type) : emit.CreateUIToFP(x, type);
  if (is_floating(from)) {
    x = emit.CreateIntrinsic(llvm::Intrinsic::fptosi_sat, {emit.vector_type(DType::Int64, lanes_of(x)), x->getType()},
                             {x});
  }
  return emit.CreateIntCast(x, type, is_signed(from));
}

/// The divisors 0 and -1 are replaced, as the processor's division would trap on them.
Value* divide_integers(Emitter& emit, Op op, DType dtype, Value* a, Value* b) {
  Value* const by_zero = emit.CreateIsNull(b);
  if (!is_signed(dtype)) {
    Value* const divisor = emit.CreateSelect(by_zero, like(b, 1), b);
    if (op == Op::Remainder) return emit.CreateURem(a, divisor);
    return emit.CreateSelect(by_zero, like(a, 0), emit.CreateUDiv(a, divisor));
  }
  Value* const replaced = emit.CreateOr(by_zero, emit.CreateICmpEQ(b, like(b, -1)));
  Value* const divisor = emit.CreateSelect(replaced, like(b, 1), b);
  Value* const quotient = emit.CreateSDiv(a, divisor);
  Value* const rest = emit.CreateSub(a, emit.CreateMul(quotient, divisor));
  Value* const rounded_up = emit.CreateAnd(emit.CreateIsNotNull(rest), emit.CreateIsNeg(emit.CreateXor(rest, divisor)));
  if (op == Op::Remainder) return emit.CreateSelect(rounded_up, emit.CreateAdd(rest, divisor), rest);
  Value* const floored = emit.CreateSub(quotient, emit.CreateZExt(rounded_up, a->getType()));
  return emit.CreateSelect(replaced, emit.CreateMul(a, b), floored);
}

/// LLVM's instruction selection (19 and 22) takes a vector quotient or remainder of two known zeros for zero. The fence
/// hides what it knows, and is no instruction.
Value* dividend(Emitter& emit, Value* a) { return emit.CreateArithmeticFence(a, a->getType()); }

Value* real_remainder(Emitter& emit, Value* a, Value* b) {
  Value* const zero = llvm::Constant::getNullValue(a->getType());
  Value* const rest = emit.CreateFRem(dividend(emit, a), b);
  Value* const signs_differ = emit.CreateXor(emit.CreateFCmpOLT(rest, zero), emit.CreateFCmpOLT(b, zero));
  return emit.CreateSelect(emit.CreateAnd(emit.CreateFCmpONE(rest, zero), signs_differ), emit.CreateFAdd(rest, b),
                           rest);
}

Value* unrounded(Emitter& emit, Op op, DType result, DType dtype, const Values& args) {
  Value* const a = args.front();
  Value* const b = args.back();
  const bool real = is_floating(dtype);
  switch (op) {
    case Op::Copy: return a;
    case Op::Cast: return convert(emit, result, dtype, a);
    case Op::Neg: return real ? emit.CreateFNeg(a) : emit.CreateNeg(a);
    case Op::Abs:
      if (real) return emit.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, a);
      return is_signed(dtype) ? emit.CreateBinaryIntrinsic(llvm::Intrinsic::abs, a, emit.getFalse()) : a;
    case Op::Floor: return emit.CreateUnaryIntrinsic(llvm::Intrinsic::floor, a);
    case Op::Round: return emit.CreateUnaryIntrinsic(llvm::Intrinsic::roundeven, a);
    case Op::Sqrt: return emit.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, a);
    case Op::Exp:
    case Op::Expm1:
    case Op::Log:
    case Op::Log1p:
    case Op::Sin:
    case Op::Cos:
    case Op::Tanh:
    case Op::Sigmoid:
    case Op::Erf: return emit_math(emit, op, a);
    case Op::Add: return real ? emit.CreateFAdd(a, b) : emit.CreateAdd(a, b);
    case Op::Sub: return real ? emit.CreateFSub(a, b) : emit.CreateSub(a, b);
    case Op::Mul: return real ? emit.CreateFMul(a, b) : emit.CreateMul(a, b);
    case Op::Div: return emit.CreateFDiv(dividend(emit, a), b);
    case Op::FloorDiv:
    case Op::Remainder: return real ? real_remainder(emit, a, b) : divide_integers(emit, op, dtype, a, b);
    case Op::Maximum: return extreme(emit, dtype, less(emit, dtype, a, b), a, b);
    case Op::Minimum: return extreme(emit, dtype, less(emit, dtype, b, a), a, b);
    case Op::And: return emit.CreateAnd(a, b);
    case Op::Or: return emit.CreateOr(a, b);
    case Op::Xor: return emit.CreateXor(a, b);
    case Op::Equal: return real ? emit.CreateFCmpOEQ(a, b) : emit.CreateICmpEQ(a, b);
    case Op::Less: return less(emit, dtype, a, b);
    case Op::LessEqual: return real ? emit.CreateFCmpOLE(a, b) : emit.CreateNot(less(emit, dtype, b, a));
    case Op::Select: return emit.CreateSelect(a, args[1], b);
    default: break;
  }
  if (kind(op) != ir::OpKind::Elementwise) internal_error("{} is not an elementwise op", ir::info(op).name);
  return call_per_lane(emit, std::string(ir::info(op).name), args);  // The C library's function of that name.
}

}  // namespace

Value* emit_elementwise(Emitter& emit, Op op, DType result, DType operand, const Values& args) {
  Value* const value = unrounded(emit, op, result, operand, args);
  return is_half(result) && op != Op::Select ? round_to_half(emit, result, value) : value;
}

Value* emit_random(Emitter& emit, Value* key, Value* low, Value* high) {
  const int lanes = lanes_of(low);
  const auto key_half = [&](std::uint64_t shift) {
    return emit.CreateVectorSplat(static_cast<unsigned>(lanes),
                                  emit.CreateTrunc(emit.CreateLShr(key, shift), emit.getInt32Ty()));
  };
  const auto mix = [&](Value* x, std::uint64_t shift, std::uint32_t multiplier) {
    return emit.CreateMul(emit.CreateXor(x, emit.CreateLShr(x, shift)), like(x, static_cast<std::int32_t>(multiplier)));
  };
  Value* x = mix(emit.CreateAdd(low, key_half(0)), 17, ir::random_multipliers[0]);
  x = mix(emit.CreateXor(x, emit.CreateAdd(high, key_half(32))), 11, ir::random_multipliers[1]);
  x = mix(x, 15, ir::random_multipliers[2]);
  Value* const integer = emit.CreateSIToFP(emit.CreateLShr(x, 8), emit.vector_type(DType::Float32, lanes));
  return emit.CreateFMul(integer, emit.constant(0x1p-24, DType::Float32, lanes));
}

}  // namespace warmfuse::codegen::cpu
