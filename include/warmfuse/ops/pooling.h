#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/ops/reduction.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Pooling over windows of [N, C, sizes...], or of one image without the N. An option of the type Dims has one number
// for all spatial axes, or one for each.
namespace warmfuse {

/// For max pooling.
struct MaxPoolOptions {
  Dims stride = {};        ///< From one window to the next. The kernel's size if it is empty.
  Dims padding = 0;        ///< At most half the kernel.
  Dims dilation = 1;       ///< From one element of a window to the next.
  bool ceil_mode = false;  ///< Whether a last window may reach past the padding.
};
/// The greatest of each window. One element gets the whole gradient: the last NaN, or else the first of the greatest.
/// @{
Tensor max_pool1d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options = {});
Tensor max_pool2d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options = {});
Tensor max_pool3d(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options = {});
/// @}
/// Also where that element is in its channel, counted in row-major order.
/// @{
ValuesAndIndices max_pool1d_with_indices(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options = {});
ValuesAndIndices max_pool2d_with_indices(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options = {});
ValuesAndIndices max_pool3d_with_indices(const Tensor& x, const Dims& kernel_size, const MaxPoolOptions& options = {});
/// @}

/// For average pooling.
struct AvgPoolOptions {
  Dims stride = {};               ///< From one window to the next. The kernel's size if it is empty.
  Dims padding = 0;               ///< Zeros, at most half the kernel.
  bool ceil_mode = false;         ///< Whether a last window may reach past the padding.
  bool count_include_pad = true;  ///< Whether those zeros count.
  std::optional<std::int64_t> divisor_override = {};  ///< Divides each sum, in place of its count.
};
/// The mean of each window.
/// @{
Tensor avg_pool1d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options = {});
Tensor avg_pool3d(const Tensor& x, const Dims& kernel_size, const AvgPoolOptions& options = {});
/// @}

/// The means of as many windows as give `output_size`. They are as even as can be, and may overlap.
/// @{
Tensor adaptive_avg_pool1d(const Tensor& x, const Dims& output_size);
Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& output_size);
Tensor adaptive_avg_pool3d(const Tensor& x, const Dims& output_size);
/// @}
/// The greatest of each such window.
/// @{
Tensor adaptive_max_pool1d(const Tensor& x, const Dims& output_size);
Tensor adaptive_max_pool2d(const Tensor& x, const Dims& output_size);
Tensor adaptive_max_pool3d(const Tensor& x, const Dims& output_size);
/// @}
/// Also where it is.
/// @{
ValuesAndIndices adaptive_max_pool1d_with_indices(const Tensor& x, const Dims& output_size);
ValuesAndIndices adaptive_max_pool2d_with_indices(const Tensor& x, const Dims& output_size);
ValuesAndIndices adaptive_max_pool3d_with_indices(const Tensor& x, const Dims& output_size);
/// @}

}  // namespace warmfuse

#pragma GCC visibility pop
