// Ops of three operands that are rounded once.

#include "runtime/ops/common.h"
#include "warmfuse/ops/elementwise.h"

namespace warmfuse {

using namespace ops;

namespace {

/// x + (value * a) `combine` b.
Tensor add_scaled(std::string_view op, const Operand& x, const Operand& a, const Operand& b, Scalar value, Op combine) {
  const Joint joint = join(op, {&x, &a, &b});
  if (joint.dtype == DType::Bool || (combine == Op::Div && !is_floating(joint.dtype)))
    fail("{}: cannot take tensors of {}", op, joint.dtype);
  return compute([&] {
    const auto wide = [&](const Operand& operand) {
      return operand_value(op, operand, widened(joint.dtype), joint.shape);
    };
    const Value first = wide(x);
    const Value factor = wide(value);
    const Value scaled = factor * wide(a);
    return cast(first + call(combine, scaled, wide(b)), joint.dtype);
  });
}

}  // namespace

Tensor addcmul(const Tensor& x, const Tensor& a, const Tensor& b, Scalar value) {
  return add_scaled("addcmul", x, a, b, value, Op::Mul);
}

Tensor addcdiv(const Tensor& x, const Tensor& a, const Tensor& b, Scalar value) {
  return add_scaled("addcdiv", x, a, b, value, Op::Div);
}

}  // namespace warmfuse
