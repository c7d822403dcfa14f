#pragma once

#include "runtime/ops/common.h"

// For ops that work along some axes of a value. A line is the elements that differ only in those.
namespace warmfuse::ops {

/// `shape` without the rising `axes`, or with size 1 there.
Shape reduced_shape(Shape shape, const Shape& axes, bool keepdim);
/// A matrix with a row for each line.
Value as_lines(Value x, const Shape& axes);
/// `x` in a dtype that Less and Maximum take, with the same order.
Value comparable(Value x);
/// log(exp(a) + exp(b)), in float32 or float64.
Value log_add_exp(Value a, Value b);

/// An associative function of an earlier and a later value.
using Combine = FunctionRef<Value(Value, Value)>;
/// Combines each element with all before it along `axis`, in O(n) work and O(log n) nodes. With `keys`, which have
/// the shape of `x` and are sorted along the axis, each run of equal keys starts afresh from `identity`.
Value running(Value x, std::int64_t axis, Combine combine, Value keys = {}, Scalar identity = 0);

}  // namespace warmfuse::ops
