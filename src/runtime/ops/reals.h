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
/// `value`, with the gradient of `carrier`.
Value with_gradient_of(Value carrier, Value value);

// At a pole or outside its domain a function has no slope, but PyTorch's formula for that still gives something. It
// matters even if `where` drops the value, as a gradient of 0 times NaN is NaN. These two give the same.

/// `function(x)`, whose slope is `slope` where `at` holds.
Value with_slope(Value x, Value at, Value slope, FunctionRef<Value(Value)> function);
/// `x`, whose gradient is NaN where `at` holds.
Value without_slope(Value x, Value at);

}  // namespace warmfuse::ops
