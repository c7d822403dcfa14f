#pragma once

#include <llvm/IR/IRBuilder.h>

#include "ir/op.h"

namespace warmfuse::codegen::cpu {

/// Emits Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Sigmoid or Erf of a vector of floats or doubles, of any length.
/// A lane's result depends on that lane alone. It may add basic blocks, and leaves the builder in the last.
llvm::Value* emit_math(llvm::IRBuilder<>& builder, ir::Op op, llvm::Value* x);

/// Emits Pow, likewise.
llvm::Value* emit_pow(llvm::IRBuilder<>& builder, llvm::Value* base, llvm::Value* exponent);

}  // namespace warmfuse::codegen::cpu
