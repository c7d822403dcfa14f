#pragma once

#include "ir/builder.h"

// The activations that a matmul library may know. A back end recognises them by these very compositions.
namespace warmfuse::ir {

/// 0 where `x` is at most 0, and `value` elsewhere, also where `x` is NaN. Of `x` itself this is ReLU.
Value unless_at_most_zero(Value x, Value value);
bool is_relu(const Program& program, Id id);
/// Whether it is a ReLU whose derivative reads its result in place of its operand, so that a layer needs to save only
/// the one. After a norm it does not: the operand comes cheaply from what the norm's derivative reads anyway.
bool is_relu_by_result(const Program& program, Id id);

Value tanh_gelu(Value x);

}  // namespace warmfuse::ir
