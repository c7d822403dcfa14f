#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Convolutions, and the other ops that move the pixels of images. Those are [N, C, sizes...], or one by itself without
// the N. An option of the type Dims has one number for all spatial axes, or one for each.
namespace warmfuse {

/// The zeros on both sides of each axis: a number, a list, "valid" for none, or "same" for as many as keep the size.
struct ConvPadding {
  ConvPadding(int width = 0) : widths(width) {}
  ConvPadding(std::initializer_list<std::int64_t> each) : widths(each) {}
  ConvPadding(const Dims& each) : widths(each) {}
  ConvPadding(const char* kind) : widths(0), name(kind) {}

  Dims widths;                      ///< Unless it has a name.
  std::optional<std::string> name;  ///< "valid" or "same".
};

/// For `conv1d`, `conv2d` and `conv3d`.
struct ConvOptions {
  Dims stride = 1;           ///< From one output to the next, in the input.
  ConvPadding padding = {};  ///< "same" needs a stride of 1.
  Dims dilation = 1;         ///< From one element of the kernel to the next.
  std::int64_t groups = 1;   ///< Sets of channels that do not mix.
};
/// The weight is [out_channels, in_channels / groups, kernel...], and the bias [out_channels].
/// @{
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
Tensor conv3d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
/// @}

/// For the transposed convolutions.
struct ConvTransposeOptions {
  Dims stride = 1;          ///< From one input to the next, in the output.
  Dims padding = 0;         ///< Cut from both sides of the output.
  Dims output_padding = 0;  ///< Added to its end. Less than the stride or the dilation.
  std::int64_t groups = 1;  ///< Sets of channels that do not mix.
  Dims dilation = 1;        ///< From one element of the kernel to the next.
};
/// The gradient of a convolution by its input. The weight is [in_channels, out_channels / groups, kernel...].
/// @{
Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {});
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {});
Tensor conv_transpose3d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {});
/// @}

/// For `unfold` and `fold`, as for a convolution.
struct FoldOptions {
  Dims dilation = 1;  ///< From one element of a patch to the next.
  Dims padding = 0;   ///< Zeros on both sides.
  Dims stride = 1;    ///< From one patch to the next.
};
/// The patches of [N, C, H, W], as [N, C * elements of a patch, patches].
Tensor unfold(const Tensor& x, const Dims& kernel_size, const FoldOptions& options = {});
/// Adds such patches up into images of `output_size`.
Tensor fold(const Tensor& x, const Dims& output_size, const Dims& kernel_size, const FoldOptions& options = {});

/// What lies beyond the edge of `a b c`.
enum class PadMode : std::uint8_t {
  Zeros,      ///< `0 0`
  Reflect,    ///< `b a`
  Replicate,  ///< `c c`
  Circular,   ///< `a b`
};
/// Pads with the tensor's own elements. `widths` holds (before, after) pairs, the last dimension's first.
Tensor pad(const Tensor& x, const std::vector<std::int64_t>& widths, PadMode mode);

/// From [..., C * r * r, H, W] to [..., C, H * r, W * r], and back.
/// @{
Tensor pixel_shuffle(const Tensor& x, std::int64_t upscale_factor);
Tensor pixel_unshuffle(const Tensor& x, std::int64_t downscale_factor);
/// @}

/// Linear is for one spatial axis, Bilinear and Bicubic for two, and Trilinear for three. Area averages.
enum class InterpolateMode : std::uint8_t { Nearest, NearestExact, Linear, Bilinear, Bicubic, Trilinear, Area };
/// For `interpolate`. It needs either `size` or `scale_factor`.
struct InterpolateOptions {
  Dims size = {};                                   ///< Of the result.
  std::vector<double> scale_factor = {};            ///< One for all axes, or one for each.
  InterpolateMode mode = InterpolateMode::Nearest;  ///< How neighbours are mixed.
  std::optional<bool> align_corners = {};           ///< Whether the corner pixels' centres stay where they are.
  bool recompute_scale_factor = false;              ///< Whether to go by the sizes, once those are rounded.
  bool antialias = false;                           ///< Whether Bilinear and Bicubic widen their filter to shrink.
};
/// Resizes a batch of images.
Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

/// For `batch_norm` and `instance_norm`. Each tensor has one value for each channel.
struct BatchNormOptions {
  Tensor weight = {};     ///< Multiplies the result.
  Tensor bias = {};       ///< Is added to it.
  bool training = false;  ///< Whether to use the input's statistics, and to move the running ones towards them.
  double momentum = 0.1;  ///< How far those move.
  double eps = 1e-5;      ///< Is added to the variance.
};
/// Normalises each channel of [N, C, ...] over the whole batch. In training the running statistics may be undefined.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const BatchNormOptions& options = {});
/// The same for each image by itself. `training` is PyTorch's `use_input_stats`.
Tensor instance_norm(const Tensor& x, const Tensor& running_mean = {}, const Tensor& running_var = {},
                     const BatchNormOptions& options = {.training = true});
/// Normalises each of `num_groups` runs of channels, in each image by itself.
Tensor group_norm(const Tensor& x, std::int64_t num_groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

}  // namespace warmfuse

#pragma GCC visibility pop
