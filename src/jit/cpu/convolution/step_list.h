#pragma once

#include <utility>

#include "codegen/loop_kernel.h"
#include "support/element.h"

namespace warmfuse::exec::cpu::convolution {

/// Makes a loop kernel whose operands are dense and of one dtype. Its rows are pixels, and its columns channels.
class StepList {
 public:
  StepList(DType dtype, int operands) : dtype_(dtype) {
    kernel.operands.assign(operands, {.dtype = dtype, .access = codegen::Access::Dense});
  }

  int load(int operand) { return add({.kind = Kind::Load, .dtype = dtype_, .operand = operand}); }
  int constant(double value) { return add({.kind = Kind::Constant, .dtype = dtype_, .bits = encode(value, dtype_)}); }
  int compute(ir::Op op, int a, int b) {
    return add({.kind = Kind::Compute, .dtype = dtype_, .op = op, .args = {a, b}});
  }
  void store(int operand, int value) { kernel.stores.push_back({.operand = operand, .value = value}); }

  codegen::LoopKernel kernel;

 private:
  using Kind = codegen::Step::Kind;

  int add(codegen::Step step) {
    kernel.steps.push_back(std::move(step));
    return static_cast<int>(kernel.steps.size()) - 1;
  }

  DType dtype_;
};

}  // namespace warmfuse::exec::cpu::convolution
