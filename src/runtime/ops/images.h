#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/ops/common.h"
#include "warmfuse/ops/convolution.h"

// What the ops on images share. They work channels-last, and `sink_permutes` removes the permutes between them.
namespace warmfuse::ops {

/// One value for each of `axes`, from one for all or one for each. They must be from `least` on, and fit in 32 bits.
Shape per_axis(std::string_view op, std::string_view what, const Dims& values, int axes, std::int64_t least);
ir::attr::Window window_of(std::string_view op, const Shape& stride, const Shape& dilation, const Shape& padding,
                           std::int64_t groups);
/// Under "same" one more may come after the image.
Shape padding_before(std::string_view op, const ConvPadding& padding, const Shape& kernel, const Shape& stride,
                     const Shape& dilation);

/// An op's input, with a batch dimension whether or not it came with one.
struct ImageBatch {
  ImageBatch(std::string_view name, int spatial_axes, Value x);

  std::int64_t count() const { return value.shape()[0]; }
  std::int64_t channels() const { return value.shape()[1]; }
  Shape sizes() const { return value.shape().erased(0).erased(0); }
  void require_pixels() const;
  Shape per_axis(std::string_view what, const Dims& values, std::int64_t least) const {
    return ops::per_axis(op, what, values, axes, least);
  }

  Value channels_last() const;
  /// [N, pixels..., depth], if a tensor can be that large.
  Shape last_shape(const Shape& pixels, std::int64_t depth) const;
  /// What the op returns for a value that is channels-last, and for one that is not.
  Tensor result(Value last) const;
  Tensor first_result(Value first) const;

  std::string_view op;
  int axes;
  Shape given;
  Value value;  ///< [N, C, sizes...].
};

/// The elements at the `index` vector's positions along `axis`, which are first brought into range.
Value pick_along(Value x, int axis, Value index);
/// Weighted sums along `axis`. The tables have a row for each result. If the rows are `ragged`, a weight of 0 fills
/// them up, and its element is left out even if that is NaN.
Value resample(std::string_view op, Value x, int axis, Value index, Value weights, bool ragged = true);

Tensor adaptive_avg_pool(std::string_view op, int axes, const Tensor& x, const Dims& output_size);
/// `batch_norm`, whose momentum may be a tensor.
Tensor batch_norm_by(const Operand& momentum, const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                     const BatchNormOptions& options);

}  // namespace warmfuse::ops
