#include "runtime/ops/draws.h"

#include <cmath>

#include "runtime/ops/common.h"
#include "warmfuse/grad_mode.h"

namespace warmfuse::ops {
namespace {

/// Overwrites `tensor` with what `draw` makes for its shape and dtype.
void fill_randomly(std::string_view op, const Tensor& tensor, FunctionRef<Value(const Shape&, DType)> draw) {
  const GradMode guard = no_grad();
  runtime::with_recording([&] {
    const Shape shape = shape_of(op, tensor);
    const DType dtype = tensor.dtype();
    if (!is_floating(dtype)) fail("{}: needs a floating-point tensor, got {}{}", op, dtype, shape);
    runtime::assign(op, tensor, draw(shape, dtype));
  });
}

Value stretch(Value x, double offset, double scale) {
  const Value scaled = x * scalar_like(x, scale);
  return scaled + scalar_like(x, offset);
}

}  // namespace

void fill_normally(std::string_view op, const Tensor& tensor, double mean, double stddev) {
  if (!(stddev >= 0)) fail("{}: the standard deviation {} must not be negative", op, stddev);
  fill_randomly(op, tensor, [&](const Shape& shape, DType dtype) {
    return cast(stretch(normal_values(shape, widened(dtype)), mean, stddev), dtype);
  });
}

void fill_uniformly(std::string_view op, const Tensor& tensor, double low, double high) {
  if (low > high || !std::isfinite(high - low)) fail("{}: cannot draw from {} to {}", op, low, high);
  fill_randomly(op, tensor, [&](const Shape& shape, DType dtype) {
    check_finite(op, low, dtype);
    check_finite(op, high, dtype);
    check_finite(op, high - low, widened(dtype));
    const Value drawn = cast(stretch(uniform_values(shape, widened(dtype)), low, high - low), dtype);
    // Rounding can reach `high`. As in PyTorch, that draw goes to `low`, which has only half a share of its own.
    const Value is_below = call(Op::Less, widen(drawn), widen(scalar_like(drawn, high)));
    return select(is_below, drawn, scalar_like(drawn, low));
  });
}

}  // namespace warmfuse::ops
