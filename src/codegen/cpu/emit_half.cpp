// The 16-bit reals, in integer and float32 arithmetic that every target has, and the bfloat16 dot product.

#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/TargetParser/Triple.h>

#include "codegen/cpu/emitter.h"
#include "support/error.h"

namespace warmfuse::codegen::cpu {
namespace {

using llvm::Value;

// The difference between the biases of float32's and float16's exponents, in float32's place.
constexpr std::int64_t rebias = (127 - 15) << 23;

class Halves {
 public:
  Halves(Emitter& emit, int lanes) : emit_(emit), lanes_(lanes) {}

  Value* round_bfloat16(Value* x) {
    Value* const half_ulp = emit_.CreateAdd(emit_.CreateAnd(emit_.CreateLShr(bits(x), 16), 1), integer(0x7FFF));
    Value* const rounded = emit_.CreateAnd(emit_.CreateAdd(bits(x), half_ulp), integer(-0x10000));
    return real(emit_.CreateSelect(emit_.CreateFCmpUNO(x, x), integer(0x7FC00000), rounded));
  }

  /// Adding 2¹³ times the value's own power of two pushes the bits that float16 lacks off the end.
  Value* round_float16(Value* x) {
    Value* const size = emit_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
    Value* const normal = emit_.CreateSelect(is_subnormal(size), number(0x1p-14), size);
    Value* const pusher = emit_.CreateFMul(real(emit_.CreateAnd(bits(normal), 0x7F800000)), number(0x1p13));
    Value* const rounded = emit_.CreateSelect(emit_.CreateFCmpOGE(size, number(65520)), real(integer(0x7F800000)),
                                              emit_.CreateFSub(emit_.CreateFAdd(size, pusher), pusher));
    return emit_.CreateCopySign(rounded, x);
  }

  Value* from_float16(Value* stored) {
    Value* const size = emit_.CreateAnd(stored, 0x7FFF);
    Value* const shift = emit_.CreateSelect(emit_.CreateICmpSGE(size, integer(0x7C00)), integer(2 * rebias),
                                            integer(rebias));  // Infinity and NaN keep the greatest exponent.
    Value* const normal = emit_.CreateAdd(emit_.CreateShl(size, 13), shift);
    Value* const subnormal = bits(emit_.CreateFMul(emit_.CreateSIToFP(size, number(0)->getType()), number(0x1p-24)));
    Value* const wide = emit_.CreateSelect(emit_.CreateICmpSLT(size, integer(0x400)), subnormal, normal);
    return real(emit_.CreateOr(wide, emit_.CreateShl(emit_.CreateXor(stored, size), 16)));
  }

  Value* to_float16(Value* x) {
    Value* const size = emit_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
    Value* const shift =
        emit_.CreateSelect(emit_.CreateICmpSGE(bits(size), integer(0x7F800000)), integer(2 * rebias), integer(rebias));
    Value* const normal = emit_.CreateLShr(emit_.CreateSub(bits(size), shift), 13);
    // The last place of 0.5 is float16's least value.
    Value* const subnormal = emit_.CreateAnd(bits(emit_.CreateFAdd(size, number(0.5))), 0x3FF);
    return emit_.CreateOr(emit_.CreateSelect(is_subnormal(size), subnormal, normal),
                          emit_.CreateAnd(emit_.CreateLShr(bits(x), 16), 0x8000));
  }

  /// As vdpbf16ps does: the high halves first, each product fused with its addition, and subnormals flushed.
  Value* pair_dot(Value* sums, Value* a, Value* b) {
    const auto add = [&](Value* x, Value* y) {
      sums =
          emit_.CreateIntrinsic(llvm::Intrinsic::fma, {sums->getType()}, {flush(real(x)), flush(real(y)), flush(sums)});
    };
    add(emit_.CreateAnd(a, integer(-0x10000)), emit_.CreateAnd(b, integer(-0x10000)));
    add(emit_.CreateShl(a, 16), emit_.CreateShl(b, 16));
    return flush(sums);
  }

  Value* bits(Value* x) { return emit_.CreateBitCast(x, emit_.vector_type(DType::Int32, lanes_)); }
  Value* real(Value* x) { return emit_.CreateBitCast(x, emit_.vector_type(DType::Float32, lanes_)); }

 private:
  Value* integer(std::int64_t value) { return emit_.constant(value, DType::Int32, lanes_); }
  Value* number(double value) { return emit_.constant(value, DType::Float32, lanes_); }
  Value* flush(Value* x) {
    Value* const tiny = emit_.CreateIsNull(emit_.CreateAnd(bits(x), 0x7F800000));
    return emit_.CreateSelect(tiny, emit_.CreateCopySign(number(0), x), x);
  }
  Value* is_subnormal(Value* size) { return emit_.CreateFCmpOLT(size, number(0x1p-14)); }

  Emitter& emit_;
  int lanes_;
};

}  // namespace

Value* round_to_half(Emitter& emit, DType dtype, Value* x) {
  Halves halves(emit, lanes_of(x));
  return dtype == DType::Float16 ? halves.round_float16(x) : halves.round_bfloat16(x);
}

Value* decode_half(Emitter& emit, DType dtype, Value* stored) {
  Halves halves(emit, lanes_of(stored));
  Value* const wide = emit.CreateZExt(stored, emit.vector_type(DType::Int32, lanes_of(stored)));
  return dtype == DType::Float16 ? halves.from_float16(wide) : halves.real(emit.CreateShl(wide, 16));
}

Value* encode_half(Emitter& emit, DType dtype, Value* x) {
  Halves halves(emit, lanes_of(x));
  return dtype == DType::Float16 ? halves.to_float16(x) : emit.CreateLShr(halves.bits(x), 16);
}

Value* emit_pair_dot(Emitter& emit, const Target& target, Value* sums, Value* a, Value* b) {
  const int lanes = lanes_of(sums);
  if (target.pair_dot == PairDot::None) internal_error("the target has no bfloat16 dot product");
  if (target.pair_dot == PairDot::Emulated) return Halves(emit, lanes).pair_dot(sums, a, b);
  llvm::Type* const pairs = llvm::FixedVectorType::get(emit.getBFloatTy(), static_cast<unsigned>(2 * lanes));
  const llvm::Intrinsic::ID dot = llvm::Triple(target.triple).isX86()
                                      ? llvm::Intrinsic::ID{llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512}
                                      : llvm::Intrinsic::ID{llvm::Intrinsic::aarch64_neon_bfdot};
  return emit.CreateIntrinsic(sums->getType(), dot, {sums, emit.CreateBitCast(a, pairs), emit.CreateBitCast(b, pairs)});
}

}  // namespace warmfuse::codegen::cpu
