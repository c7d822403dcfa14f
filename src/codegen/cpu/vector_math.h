#pragma once

#include <llvm/IR/IRBuilder.h>

#include <string>

#include "ir/op.h"

namespace warmfuse::codegen::cpu {

/// Emits Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Sigmoid or Erf of a vector of floats or doubles, of any length.
/// A lane's result depends on that lane alone. It may add basic blocks, and leaves the builder in the last.
///
/// Doubles call the C library. Floats are inline, but for sin and cos beyond 2^17, and have the same bits on every
/// target: one without FMA calls fmaf. Their worst errors over all floats, subnormals included, in ULP:
///
///   exp   expm1  log   log1p  sin   cos   tanh  sigmoid  erf
///   1.99  1.53   0.92  0.91   1.86  1.85  3.00  3.50     3.71
///
/// NaN, infinities and signed zeros are as in C, and a bounded function never leaves its range.
llvm::Value* emit_math(llvm::IRBuilder<>& builder, ir::Op op, llvm::Value* x);

/// The correctly rounded square root of 16 floats, for AVX-512. Intel's own instruction takes three times as long,
/// on the divider that an optimizer's update also waits for. It may add basic blocks.
llvm::Value* emit_avx512_sqrt(llvm::IRBuilder<>& builder, llvm::Value* x);

/// Calls the C library's function on each lane. `name` is that for doubles; floats call the one that ends in f.
llvm::Value* call_per_lane(llvm::IRBuilder<>& builder, std::string name, llvm::ArrayRef<llvm::Value*> operands);

}  // namespace warmfuse::codegen::cpu
