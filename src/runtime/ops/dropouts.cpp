// Dropouts of elements and of whole channels, and those for selu.

#include <cmath>

#include "runtime/ops/common.h"
#include "runtime/record/splits.h"
#include "warmfuse/ops/activation.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Multiplies by `scale` with one draw for each position of the first `drawn` axes, and by 0 with probability `p`.
Value kept_scale(Value x, int drawn, double p, double scale) {
  Value corner = x;
  for (int axis = drawn; axis < x.rank(); ++axis) corner = slice(corner, axis, 0, 1);
  const Value draw = runtime::dropout_values(corner);
  const Value kept = call(Op::LessEqual, scalar_like(draw, p), draw);
  // At p = 1 the scale is never chosen.
  return broadcast(ir::apply(Op::Select, {kept, scalar_like(corner, scale), zero_like(corner)}), x.shape());
}

Tensor drop_some(std::string_view op, const Tensor& x, int drawn, double p, bool training,
                 FunctionRef<Value(Value)> function) {
  check_probability(op, p);
  if (shape_of(op, x).numel() == 0 || p == 0 || !training) return x;
  if (x.dim() < drawn) fail("{}: the input {} has no dimension of channels", op, x.shape());
  return map_floating(op, x, function);
}

Tensor drop_channels(std::string_view op, const Tensor& x, int drawn, double p, bool training) {
  return drop_some(op, x, drawn, p, training, [&](Value v) { return v * kept_scale(v, drawn, p, 1 / (1 - p)); });
}

/// What is dropped becomes the least value of selu, and an affine map restores the mean and the variance.
Tensor drop_to_least(std::string_view op, const Tensor& x, int drawn, double p, bool training) {
  constexpr double depth = 1.7580993408473766;
  const double scale = p == 1 ? 0 : 1 / std::sqrt((depth * depth * p + 1) * (1 - p));
  return drop_some(op, x, drawn, p, training, [&](Value v) {
    const Value above = v + depth;
    const Value kept = above * kept_scale(v, drawn, p, scale);
    return kept + scalar_like(v, depth * scale * (p - 1));
  });
}

}  // namespace

// A product, as in PyTorch: a dropped NaN or infinity gives NaN.
Value ops::drop(Value x, double p, double scale) { return x * kept_scale(x, x.rank(), p, scale); }

Tensor dropout(const Tensor& x, double p, bool training, DropoutMode mode) {
  check_probability("dropout", p);
  const bool upscale = mode == DropoutMode::UpscaleInTrain;
  if (x.defined() && (p == 0 || (upscale && !training))) return x;
  return map_floating("dropout", x, [&](Value v) {
    return training ? drop(v, p, upscale ? 1 / (1 - p) : 1) : v * scalar_like(v, 1 - p);
  });
}

Tensor dropout1d(const Tensor& x, double p, bool training) {
  const int rank = shape_of("dropout1d", x).size();
  if (rank != 2 && rank != 3) fail("dropout1d: the input is {}, and must be [N, C, L] or [C, L]", x.shape());
  return drop_channels("dropout1d", x, rank - 1, p, training);
}

Tensor dropout2d(const Tensor& x, double p, bool training) { return drop_channels("dropout2d", x, 2, p, training); }

Tensor dropout3d(const Tensor& x, double p, bool training) {
  return drop_channels("dropout3d", x, shape_of("dropout3d", x).size() == 5 ? 2 : 1, p, training);
}

Tensor alpha_dropout(const Tensor& x, double p, bool training) {
  return drop_to_least("alpha_dropout", x, shape_of("alpha_dropout", x).size(), p, training);
}

Tensor feature_alpha_dropout(const Tensor& x, double p, bool training) {
  return drop_to_least("feature_alpha_dropout", x, 2, p, training);
}

}  // namespace warmfuse
