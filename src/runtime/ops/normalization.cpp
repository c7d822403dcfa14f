#include <algorithm>

#include "runtime/ops/common.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse {

using namespace ops;

namespace {

/// The trailing axes of `shape`, which must have the sizes `normalized`.
Shape normalized_axes(std::string_view op, const Shape& shape, const Shape& normalized, double eps) {
  if (!(eps >= 0)) fail("{}: eps {} must not be negative", op, eps);
  if (normalized.empty()) fail("{}: normalized_shape is empty", op);
  const int first = shape.size() - normalized.size();
  if (first < 0 || !std::equal(normalized.begin(), normalized.end(), shape.begin() + first)) {
    fail("{}: the input {} does not end in normalized_shape {}", op, shape, normalized);
  }
  Shape axes;
  for (int axis = first; axis < shape.size(); ++axis) axes.push_back(axis);
  return axes;
}

/// A weight or a bias, stretched over the rows of `x`.
Value along_rows(std::string_view op, std::string_view what, const Tensor& tensor, const Shape& normalized, Value x) {
  const Value v = value_of(op, tensor);
  if (v.shape() != normalized || widened(v.dtype()) != x.dtype()) {
    fail("{}: the {} is {}{}, and must be {}{}", op, what, v.dtype(), v.shape(), x.dtype(), normalized);
  }
  return broadcast(widen(v), x.shape());
}

/// One root and one division per row.
Value divide_by_rms(Value x, const Shape& axes, double eps) {
  const Value mean_square = mean_over(x * x, axes);
  return x * broadcast(1.0 / call(Op::Sqrt, mean_square + scalar_like(mean_square, eps)), x.shape());
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  double eps) {
  constexpr std::string_view op = "layer_norm";
  return map_floating(op, autocast_range(x), [&](Value v) {
    const Shape axes = normalized_axes(op, v.shape(), normalized_shape, eps);
    v = divide_by_rms(v - broadcast(mean_over(v, axes), v.shape()), axes, eps);
    if (weight.defined()) v = v * along_rows(op, "weight", weight, normalized_shape, v);
    if (bias.defined()) v = v + along_rows(op, "bias", bias, normalized_shape, v);
    return v;
  });
}

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, std::optional<double> eps) {
  constexpr std::string_view op = "rms_norm";
  return map_floating(op, autocast_range(x), [&](Value v) {
    const double guard = eps.value_or(v.dtype() == DType::Float64 ? std::numeric_limits<double>::epsilon()
                                                                  : std::numeric_limits<float>::epsilon());
    v = divide_by_rms(v, normalized_axes(op, v.shape(), normalized_shape, guard), guard);
    return weight.defined() ? v * along_rows(op, "weight", weight, normalized_shape, v) : v;
  });
}

}  // namespace warmfuse
