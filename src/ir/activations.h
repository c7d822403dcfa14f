#pragma once

#include "ir/builder.h"

// The activations that a matmul library may know. A back end recognises them by these very compositions.
namespace warmfuse::ir {

/// 0 where `x` is at most 0, and `value` elsewhere, also where `x` is NaN. Of `x` itself this is ReLU.
Value unless_at_most_zero(Value x, Value value);
/// Its derivative reads its result in place of its operand, so that a layer needs to save only the one.
bool is_relu(const Program& program, Id id);

Value tanh_gelu(Value x);

}  // namespace warmfuse::ir
