#pragma once

#include "binding.h"
#include "runtime/record/record.h"

// For ops that the bindings compose of several. In a 16-bit dtype these too compute in float32, and round once.
namespace warmfuse::python {

/// `operand` in the dtype in which a result of `dtype` is computed. A number stays as it is.
inline Operand widened_for(DType dtype, const Operand& operand) {
  return operand.is_tensor() ? Operand(operand.tensor().to(ir::widened(dtype))) : operand;
}

/// `function(input)`, for an op that is given the dtype of its result.
template <class Function>
Tensor computed_as(MaybeDType dtype, const Tensor& input, const Function& function) {
  if (!dtype || (*dtype == input.dtype() && is_floating(*dtype))) return function(input);
  return runtime::record([&] { return function(input.to(ir::widened(*dtype))).to(*dtype); });
}

}  // namespace warmfuse::python
