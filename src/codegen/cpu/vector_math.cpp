#include "codegen/cpu/vector_math.h"

#include <llvm/IR/Intrinsics.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/MDBuilder.h>
#include <llvm/IR/Module.h>

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <numbers>
#include <span>
#include <string>

#include "support/error.h"
#include "support/function_ref.h"

namespace warmfuse::codegen::cpu {
namespace {

using llvm::Value;

// Minimax coefficients from scripts/fit_vector_math.py, lowest degree first.
// exp(r), and (expm1(r) - r) / r^2, for |r| <= (ln 2) / 2.
constexpr std::array exp_series = {1.0F, 0.9999997F, 0.49999148F, 0.1666765F, 0.041898154F, 0.008289493F};
constexpr std::array expm1_tail = {0.49999997F, 0.16666546F, 0.041667435F, 0.008366259F, 0.0013870671F};
// (log1p(f) - f) / f^2, for 1 + f in [sqrt(1/2), sqrt(2)].
constexpr std::array log1p_tail = {-0.49999988F, 0.33333325F, -0.2500161F, 0.20002013F, -0.1660843F,
                                   0.14180596F,  -0.132475F,  0.12914729F, -0.0762317F};
// (sin(r) - r) / r^3 in powers of r^2, for |r| <= 1.6.
constexpr std::array sin_tail = {-0.16666658F, 0.00833303F, -0.00019806842F, 2.5994661e-06F};
// For FloatMath::saturating.
constexpr float tanh_limit = 9.1F;
constexpr std::array tanh_rising = {0.875F,       0.38770288F,  0.20775177F,    0.065405644F,
                                    0.016291942F, 0.003254547F, 0.00041274948F, 7.694326e-05F};
constexpr std::array tanh_falling = {0.875F, -0.48729742F, 0.111720935F, -0.013144843F, 0.00079125096F, -1.942938e-05F};
constexpr float erf_limit = 3.9F;
constexpr std::array erf_rising = {0.95206994F,  -0.46508023F,   0.20352305F,  0.0030439273F,
                                   0.003435491F, 0.00052238174F, 0.0014205968F};
constexpr std::array erf_falling = {0.84375F,    -1.3642365F,    0.92670643F,  -0.33831632F,
                                    0.06996512F, -0.0077662086F, 0.0003612473F};

// Adding this to a small number rounds it to an integer, which then sits in the low bits of the sum.
constexpr float rounder = 0x1.8p23F;
constexpr int mantissa_bits = 23;
constexpr int exponent_bias = 127;
constexpr std::uint32_t sign_bit = 0x80000000;
constexpr float infinity = std::numeric_limits<float>::infinity();

// ln 2 and pi as sums of floats.
constexpr std::array ln2_parts = {0x1.62e43p-1F, -0x1.05c61p-29F};
constexpr std::array pi_parts = {0x1.921fb6p+1F, -0x1.777a5cp-24F, -0x1.ee59dap-49F};

// exp rounds to 0 from about 2^-150 down, so its argument is raised to where n = -151. There 2^(n + 24) has all bits
// zero: very negative arguments give 0 with no test, and without the subnormals that slow some processors down.
constexpr float exp_floor = -104.5F;
constexpr int exp_headroom = 24;

Value* emit_double_sigmoid(llvm::IRBuilder<>& builder, Value* x) {
  Value* one = llvm::ConstantFP::get(x->getType(), 1.0);
  Value* magnitude = builder.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
  Value* e = call_per_lane(builder, "exp", {builder.CreateFNeg(magnitude)});
  Value* negative = builder.CreateFCmpOLT(x, llvm::ConstantFP::getZero(x->getType()));
  Value* numerator = builder.CreateSelect(negative, e, one);
  return builder.CreateFDiv(numerator, builder.CreateFAdd(one, e));
}

/// The functions on one vector type of floats. Every multiply-add is fused explicitly, so all targets give the same
/// bits.
class FloatMath {
 public:
  FloatMath(llvm::IRBuilder<>& builder, llvm::VectorType* type)
      : b_(builder), floats_(type), integers_(llvm::VectorType::getInteger(type)) {}

  Value* exp(Value* x) {
    // 2^n does not fit a float at either end, so it is applied as 2^n / last, and then last.
    Value* negative = b_.CreateICmpSLT(bits(x), integer(0));
    Value* last = b_.CreateSelect(negative, real(1.0F / (1 << exp_headroom)), real(2));
    const auto [r, power] = split_exponent(clamp(x, exp_floor, 89), exponent_bias);
    Value* first = from_bits(b_.CreateSub(bits(power), bits(last)));
    return b_.CreateFMul(b_.CreateFMul(polynomial(r, exp_series), first), last);
  }

  Value* sigmoid(Value* x) {
    // e / (e + 1), with both terms scaled by the headroom. At 20 the sum rounds to e.
    const auto [r, power] = split_exponent(clamp(x, exp_floor, 20), exp_headroom);
    Value* e = b_.CreateFMul(polynomial(r, exp_series), power);
    return b_.CreateFDiv(e, b_.CreateFAdd(e, real(1 << exp_headroom)));
  }

  Value* expm1(Value* x) {
    // 2^n expm1(r) + (2^n - 1), computed at half the size because n may be 128.
    const auto [r, half_power] = split_exponent(clamp(x, -18, 89), -1);
    Value* small = fma(b_.CreateFMul(r, r), polynomial(r, expm1_tail), r);
    Value* half = fma(half_power, small, b_.CreateFSub(half_power, real(0.5F)));
    return unless_tiny(x, b_.CreateFAdd(half, half));
  }

  Value* log(Value* x) {
    Value* subnormal = b_.CreateFCmpOLT(x, real(std::numeric_limits<float>::min()));
    Value* scaled = b_.CreateFMul(x, b_.CreateSelect(subnormal, real(1 << mantissa_bits), real(1)));
    const auto [f, n] = split_mantissa(scaled);
    Value* exponent = b_.CreateFSub(n, b_.CreateSelect(subnormal, real(mantissa_bits), real(0)));
    Value* of_mantissa = fma(b_.CreateFMul(f, f), polynomial(f, log1p_tail), f);
    return log_or_limit(x, fma(exponent, real(ln2_parts[0]), of_mantissa));
  }

  Value* log1p(Value* x) {
    // log(u) + lost / u, where lost is what rounding took from u = 1 + x.
    Value* u = b_.CreateFAdd(x, real(1));
    Value* correction = b_.CreateFDiv(b_.CreateFSub(x, b_.CreateFSub(u, real(1))), u);
    const auto [f, n] = split_mantissa(u);
    Value* of_mantissa = b_.CreateFAdd(f, fma(b_.CreateFMul(f, f), polynomial(f, log1p_tail), correction));
    return unless_tiny(x, log_or_limit(u, fma(n, real(ln2_parts[0]), of_mantissa)));
  }

  Value* sin(Value* x) {
    // sin x = (-1)^n sin(x - n pi).
    Value* rounded = fma(x, real(std::numbers::inv_pi_v<float>), real(rounder));
    Value* result = reduced_sin(x, b_.CreateFSub(rounded, real(rounder)), rounded);
    return unless_huge(x, "sin", unless_tiny(x, result));
  }

  Value* cos(Value* x) {
    // cos x = (-1)^n sin(x - (n - 1/2) pi).
    Value* rounded = b_.CreateFAdd(fma(x, real(std::numbers::inv_pi_v<float>), real(0.5F)), real(rounder));
    Value* multiple = b_.CreateFSub(b_.CreateFSub(rounded, real(rounder)), real(0.5F));
    return unless_huge(x, "cos", reduced_sin(x, multiple, rounded));
  }

  /// An odd function that rounds to 1 at `limit`, as N / (N + R) with N = |x| rising(|x|) and R = falling(|x|).
  /// The rounding errors of N cancel as R vanishes, so this form reaches 1 exactly and never passes it.
  Value* saturating(Value* x, float limit, std::span<const float> rising, std::span<const float> falling) {
    Value* a = at_most(abs(x), limit);
    Value* n = b_.CreateFMul(a, polynomial(a, rising));
    Value* magnitude = b_.CreateFDiv(n, b_.CreateFAdd(n, polynomial(a, falling)));
    return from_bits(b_.CreateOr(bits(magnitude), b_.CreateAnd(bits(x), integer(sign_bit))));
  }

  /// Markstein's iteration: one step on an estimate of 14 bits, and a correction by the exact residual.
  Value* avx512_sqrt(Value* x) {
    // The floor gives 0 a finite estimate, and so its own value.
    constexpr float least = 0x1p-100F;
    Value* estimate = b_.CreateIntrinsic(llvm::Intrinsic::x86_avx512_rsqrt14_ps_512, {},
                                         {at_least(x, least), real(0), b_.getInt16(0xFFFF)});
    Value* root = b_.CreateFMul(x, estimate);
    Value* half = b_.CreateFMul(estimate, real(0.5F));
    Value* error = fma(b_.CreateFNeg(root), half, real(0.5F));
    root = fma(root, error, root);
    half = fma(half, error, half);
    root = fma(fma(b_.CreateFNeg(root), root, x), half, root);

    // Below the floor the residual could underflow. Negative numbers, infinity and NaN lie above the range.
    const auto first = std::bit_cast<std::uint32_t>(least);
    Value* outside = b_.CreateICmpUGE(b_.CreateSub(bits(x), integer(first)),
                                      integer(std::bit_cast<std::uint32_t>(infinity) - first));
    return unless_any(b_.CreateAnd(outside, b_.CreateIsNotNull(bits(x))), root,
                      [&] { return b_.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, x); });
  }

 private:
  struct Split {
    Value* reduced;
    Value* scale;
  };

  Value* real(float value) { return llvm::ConstantFP::get(floats_, value); }
  Value* integer(std::uint32_t value) { return llvm::ConstantInt::get(integers_, value); }
  Value* bits(Value* x) { return b_.CreateBitCast(x, integers_); }
  Value* from_bits(Value* x) { return b_.CreateBitCast(x, floats_); }
  Value* abs(Value* x) { return b_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x); }
  Value* fma(Value* x, Value* y, Value* z) { return b_.CreateIntrinsic(llvm::Intrinsic::fma, {floats_}, {x, y, z}); }

  // These keep NaN, and each select is one instruction on x86.
  Value* at_most(Value* x, float high) { return b_.CreateSelect(b_.CreateFCmpOGT(x, real(high)), real(high), x); }
  Value* at_least(Value* x, float low) { return b_.CreateSelect(b_.CreateFCmpOLT(x, real(low)), real(low), x); }
  Value* clamp(Value* x, float low, float high) { return at_least(at_most(x, high), low); }

  Value* polynomial(Value* x, std::span<const float> coefficients) {
    Value* sum = real(coefficients.back());
    for (std::size_t k = coefficients.size() - 1; k-- > 0;) sum = fma(sum, x, real(coefficients[k]));
    return sum;
  }

  /// x less `multiple` times the sum of `parts`.
  Value* subtract_multiple(Value* x, Value* multiple, std::span<const float> parts) {
    for (const float part : parts) x = fma(multiple, real(-part), x);
    return x;
  }

  /// r and 2^(n + offset), where x = n ln 2 + r and |r| <= (ln 2) / 2.
  Split split_exponent(Value* x, int offset) {
    Value* shift = real(rounder + static_cast<float>(exponent_bias + offset));
    Value* rounded = fma(x, real(std::numbers::log2e_v<float>), shift);
    Value* r = subtract_multiple(x, b_.CreateFSub(rounded, shift), ln2_parts);
    return {.reduced = r, .scale = from_bits(b_.CreateShl(bits(rounded), mantissa_bits))};
  }

  /// f and n, where the normal number x is 2^n (1 + f) and 1 + f is in [sqrt(1/2), sqrt(2)).
  Split split_mantissa(Value* x) {
    Value* start = integer(std::bit_cast<std::uint32_t>(std::numbers::sqrt2_v<float> / 2));
    Value* distance = b_.CreateSub(bits(x), start);
    Value* mantissa = from_bits(b_.CreateAdd(b_.CreateAnd(distance, (1 << mantissa_bits) - 1), start));
    Value* f = b_.CreateFSub(mantissa, real(1));
    return {.reduced = f, .scale = b_.CreateSIToFP(b_.CreateAShr(distance, mantissa_bits), floats_)};
  }

  /// `result` where x is positive and finite, and otherwise what log gives there.
  Value* log_or_limit(Value* x, Value* result) {
    result = b_.CreateSelect(b_.CreateFCmpOLT(x, real(infinity)), result, x);
    result = b_.CreateSelect(b_.CreateFCmpOEQ(x, real(0)), real(-infinity), result);
    return b_.CreateSelect(b_.CreateFCmpOLT(x, real(0)), real(std::numeric_limits<float>::quiet_NaN()), result);
  }

  /// For f(x) = x + O(x^2): x itself where f rounds to it, which keeps subnormals and the sign of zero.
  Value* unless_tiny(Value* x, Value* result) {
    return b_.CreateSelect(b_.CreateFCmpOLT(abs(x), real(0x1p-24F)), x, result);
  }

  /// sin(x - multiple pi), negated where the lowest bit of `parity` is set.
  Value* reduced_sin(Value* x, Value* multiple, Value* parity) {
    Value* r = subtract_multiple(x, multiple, pi_parts);
    Value* square = b_.CreateFMul(r, r);
    Value* result = clamp(fma(b_.CreateFMul(polynomial(square, sin_tail), square), r, r), -1, 1);
    return from_bits(b_.CreateXor(bits(result), b_.CreateShl(bits(parity), 31)));
  }

  /// `result`, but the C library's value where x is too large for `reduced_sin`.
  Value* unless_huge(Value* x, const char* name, Value* result) {
    Value* huge = b_.CreateFCmpOGT(abs(x), real(0x1p17F));
    return unless_any(huge, result, [&] { return b_.CreateSelect(huge, call_per_lane(b_, name, {x}), result); });
  }

  /// `result`, or `otherwise()` in the rare case that a lane is `special`.
  Value* unless_any(Value* special, Value* result, FunctionRef<Value*()> otherwise) {
    llvm::BasicBlock* start = b_.GetInsertBlock();
    auto* slow = llvm::BasicBlock::Create(b_.getContext(), "special", start->getParent());
    auto* done = llvm::BasicBlock::Create(b_.getContext(), "merged", start->getParent());
    b_.CreateCondBr(b_.CreateOrReduce(special), slow, done,
                    llvm::MDBuilder(b_.getContext()).createUnlikelyBranchWeights());

    b_.SetInsertPoint(slow);
    Value* patched = otherwise();
    b_.CreateBr(done);

    b_.SetInsertPoint(done);
    llvm::PHINode* merged = b_.CreatePHI(floats_, 2);
    merged->addIncoming(result, start);
    merged->addIncoming(patched, slow);
    return merged;
  }

  llvm::IRBuilder<>& b_;
  llvm::Type* floats_;
  llvm::Type* integers_;
};

}  // namespace

Value* emit_math(llvm::IRBuilder<>& builder, ir::Op op, Value* x) {
  auto* type = llvm::cast<llvm::VectorType>(x->getType());
  const bool single = type->getElementType()->isFloatTy();
  const auto library = [&](const char* name) { return call_per_lane(builder, name, {x}); };
  FloatMath math(builder, type);
  switch (op) {
    case ir::Op::Exp: return single ? math.exp(x) : library("exp");
    case ir::Op::Expm1: return single ? math.expm1(x) : library("expm1");
    case ir::Op::Log: return single ? math.log(x) : library("log");
    case ir::Op::Log1p: return single ? math.log1p(x) : library("log1p");
    case ir::Op::Sin: return single ? math.sin(x) : library("sin");
    case ir::Op::Cos: return single ? math.cos(x) : library("cos");
    case ir::Op::Tanh: return single ? math.saturating(x, tanh_limit, tanh_rising, tanh_falling) : library("tanh");
    case ir::Op::Erf: return single ? math.saturating(x, erf_limit, erf_rising, erf_falling) : library("erf");
    case ir::Op::Sigmoid: return single ? math.sigmoid(x) : emit_double_sigmoid(builder, x);
    default: internal_error("emit_math: op {} is not a function of the maths library", static_cast<int>(op));
  }
}

Value* emit_avx512_sqrt(llvm::IRBuilder<>& builder, Value* x) {
  return FloatMath(builder, llvm::cast<llvm::VectorType>(x->getType())).avx512_sqrt(x);
}

Value* call_per_lane(llvm::IRBuilder<>& builder, std::string name, llvm::ArrayRef<Value*> operands) {
  auto* type = llvm::cast<llvm::FixedVectorType>(operands.front()->getType());
  llvm::Type* element = type->getElementType();
  if (element->isFloatTy()) name += 'f';
  const llvm::SmallVector<llvm::Type*, 2> parameters(operands.size(), element);
  const llvm::FunctionCallee function = builder.GetInsertBlock()->getModule()->getOrInsertFunction(
      name, llvm::FunctionType::get(element, parameters, false));

  Value* result = llvm::PoisonValue::get(type);
  for (unsigned lane = 0; lane < type->getNumElements(); ++lane) {
    llvm::SmallVector<Value*, 2> arguments;
    for (Value* operand : operands) arguments.push_back(builder.CreateExtractElement(operand, lane));
    llvm::CallInst* call = builder.CreateCall(function, arguments);
    call->setDoesNotThrow();
    result = builder.CreateInsertElement(result, call, lane);
  }
  return result;
}

}  // namespace warmfuse::codegen::cpu
