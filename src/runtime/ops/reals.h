#pragma once

#include "runtime/ops/common.h"

// For functions of the reals that are composed of several primitives. Values are float32 or float64.
namespace warmfuse::ops {

/// `map_real` for two operands, which broadcast.
Tensor map_reals(std::string_view op, const Operand& a, const Operand& b, FunctionRef<Value(Value, Value)> function);
/// -1 where `x` is negative or -0, and else 1. Unlike Abs, a product with it has the right derivatives at 0.
Value unit_of(Value x);
/// `below(x)` where x < `border`, and else `above(x)`. Each is given the border in place of the other's operands, so
/// that a function which is not finite there does not spoil the gradient.
Value piecewise(Value x, double border, FunctionRef<Value(Value)> below, FunctionRef<Value(Value)> above);

}  // namespace warmfuse::ops
