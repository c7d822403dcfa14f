#include "warmfuse/nn/convolution.h"

#include <array>
#include <cmath>
#include <vector>

#include "runtime/nn/first_values.h"
#include "runtime/ops/images.h"
#include "warmfuse/nn/init.h"
#include "warmfuse/ops/elementwise.h"

namespace warmfuse::nn::definitions {
namespace {

using ops::per_axis;

void check_groups(std::string_view layer, std::int64_t in_channels, std::int64_t out_channels, std::int64_t groups) {
  if (groups < 1 || in_channels % groups != 0 || out_channels % groups != 0)
    fail("{}: {} and {} channels cannot both be cut into {} groups", layer, in_channels, out_channels, groups);
}

/// The spatial axes of a convolution's weight.
int axes_of_weight(std::string_view layer, const Tensor& weight) {
  const Shape& shape = ops::shape_of(layer, weight);
  if (shape.size() < 3 || shape.size() > 5) fail("{}: the weight {} must have 3, 4 or 5 dimensions", layer, shape);
  return shape.size() - 2;
}

}  // namespace

void ConvBase::create_tensors(std::int64_t rows, std::int64_t columns, const Shape& kernel,
                              std::optional<std::int64_t> biases) {
  stride_ = per_axis("Conv", "stride", stride_, kernel.size(), 1);
  dilation_ = per_axis("Conv", "dilation", dilation_, kernel.size(), 1);
  check_groups("Conv", rows, columns, groups_);
  weight = new_parameter("Conv", kernel.inserted(0, columns / groups_).inserted(0, rows));
  if (biases) bias = new_parameter("Conv", {*biases});
}

void ConvBase::reset_parameters() const {
  draw_for_fan(ops::shape_of("Conv", weight).product(1, weight.dim()), {weight, bias});
}

void Conv::create(int axes, std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
                  const Dims& stride, const ConvPadding& padding, const Dims& dilation, std::int64_t groups,
                  bool has_bias, PadMode padding_mode) {
  const Shape kernel = per_axis("Conv", "kernel_size", kernel_size, axes, 1);
  stride_ = stride;
  dilation_ = dilation;
  groups_ = groups;
  create_tensors(out_channels, in_channels, kernel, has_bias ? std::optional(out_channels) : std::nullopt);
  padding_ = padding;
  padding_.widths = ops::padding_before("Conv", padding, kernel, stride_, dilation_);
  padding_mode_ = padding_mode;
}

Tensor Conv::forward(const Tensor& x) const {
  const int axes = axes_of_weight("Conv", weight);
  const auto convolve = std::array{conv1d, conv2d, conv3d}.at(axes - 1);
  if (padding_mode_ == PadMode::Zeros) return convolve(x, weight, bias, {stride_, padding_, dilation_, groups_});
  const Shape kernel = weight.shape().erased(0).erased(0);
  const Shape dilation = per_axis("Conv", "dilation", dilation_, axes, 1);
  const Shape before =
      ops::padding_before("Conv", padding_, kernel, per_axis("Conv", "stride", stride_, axes, 1), dilation);
  std::vector<std::int64_t> widths;
  for (int axis = axes - 1; axis >= 0; --axis) {
    const std::int64_t rest = (dilation[axis] * (kernel[axis] - 1)) - before[axis];
    widths.insert(widths.end(), {before[axis], padding_.name == "same" ? rest : before[axis]});
  }
  return runtime::record(
      [&] { return convolve(pad(x, widths, padding_mode_), weight, bias, {stride_, 0, dilation_, groups_}); });
}

void ConvTranspose::create(int axes, std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
                           const Dims& stride, const Dims& padding, const Dims& output_padding, std::int64_t groups,
                           bool has_bias, const Dims& dilation) {
  stride_ = stride;
  dilation_ = dilation;
  groups_ = groups;
  padding_ = per_axis("ConvTranspose", "padding", padding, axes, 0);
  output_padding_ = per_axis("ConvTranspose", "output_padding", output_padding, axes, 0);
  create_tensors(in_channels, out_channels, per_axis("ConvTranspose", "kernel_size", kernel_size, axes, 1),
                 has_bias ? std::optional(out_channels) : std::nullopt);
}

Shape ConvTranspose::padding_for(const Shape& input, const Shape& output_size) const {
  constexpr std::string_view layer = "ConvTranspose";
  const int axes = weight.dim() - 2;
  if (input.size() <= axes || (output_size.size() != axes && output_size.size() != input.size()))
    fail("{}: output_size {} does not have the dimensions of the input {}, or its last {}", layer, output_size, input,
         axes);
  const Shape stride = per_axis(layer, "stride", stride_, axes, 1);
  const Shape dilation = per_axis(layer, "dilation", dilation_, axes, 1);
  const Shape padding = per_axis(layer, "padding", padding_, axes, 0);
  Shape extra;
  for (int axis = -axes; axis < 0; ++axis) {
    const std::int64_t least =
        ((input[axis] - 1) * stride[axis]) - (2 * padding[axis]) + (dilation[axis] * (weight.shape()[axis] - 1)) + 1;
    const std::int64_t most = least + stride[axis] - 1;
    if (output_size[axis] < least || output_size[axis] > most)
      fail("{}: output_size {} needs from {} to {} in place of {}", layer, output_size, least, most, output_size[axis]);
    extra.push_back(output_size[axis] - least);
  }
  return extra;
}

Tensor ConvTranspose::forward(const Tensor& x, const Dims& output_size) const {
  const auto convolve =
      std::array{conv_transpose1d, conv_transpose2d, conv_transpose3d}.at(axes_of_weight("ConvTranspose", weight) - 1);
  const Dims extra =
      output_size.empty() ? output_padding_ : Dims(padding_for(ops::shape_of("ConvTranspose", x), output_size));
  return convolve(x, weight, bias, {stride_, padding_, extra, groups_, dilation_});
}

void RunningNorm::create(int axes, std::int64_t num_features, double eps, std::optional<double> momentum, bool affine,
                         bool track_running_stats, bool has_bias) {
  axes_ = axes;
  eps_ = eps;
  momentum_ = momentum;
  tracks_ = track_running_stats;
  ops::check_shape("norm", {num_features});
  if (affine) weight = new_parameter("norm", {num_features});
  if (affine && has_bias) bias = new_parameter("norm", {num_features});
  if (!tracks_) return;
  running_mean = runtime::make_state({num_features}, parameter_dtype(), 0);
  running_var = runtime::make_state({num_features}, parameter_dtype(), 1);
  num_batches_tracked = runtime::make_state({}, DType::Int64, 0);
}

void RunningNorm::reset_parameters() const {
  for (const Tensor* ones : {&weight, &running_var}) fill_if_defined(*ones, 1);
  for (const Tensor* zeros : {&bias, &running_mean, &num_batches_tracked}) fill_if_defined(*zeros, 0);
}

Tensor BatchNorm::forward(const Tensor& x) const {
  const Shape& shape = ops::shape_of("BatchNorm", x);
  if (shape.size() != axes_ + 2 && (axes_ != 1 || shape.size() != 2))
    fail("BatchNorm{}d: the input {} must have {}{} dimensions", axes_, shape, axes_ == 1 ? "2 or " : "", axes_ + 2);
  const bool training = module_is_training();
  const BatchNormOptions options{.weight = weight,
                                 .bias = bias,
                                 .training = training || !running_mean.defined(),
                                 .momentum = momentum_.value_or(0),
                                 .eps = eps_};
  if (training && !tracks_) return batch_norm(x, {}, {}, options);
  if (!training || !num_batches_tracked.defined()) return batch_norm(x, running_mean, running_var, options);
  return runtime::record([&] {
    const Tensor count = num_batches_tracked + 1;
    Tensor result =
        momentum_ ? batch_norm(x, running_mean, running_var, options)
                  : ops::batch_norm_by(reciprocal(count.to(DType::Float64)), x, running_mean, running_var, options);
    num_batches_tracked.copy_(count);
    return result;
  });
}

Tensor InstanceNorm::forward(const Tensor& x) const {
  const Shape& shape = ops::shape_of("InstanceNorm", x);
  if (shape.size() != axes_ + 1 && shape.size() != axes_ + 2)
    fail("InstanceNorm{}d: the input {} must have {} or {} dimensions", axes_, shape, axes_ + 1, axes_ + 2);
  const BatchNormOptions options{.weight = weight,
                                 .bias = bias,
                                 .training = module_is_training() || !tracks_,
                                 .momentum = momentum_.value_or(0),
                                 .eps = eps_};
  if (shape.size() == axes_ + 2) return instance_norm(x, running_mean, running_var, options);
  return runtime::record([&] { return instance_norm(x.unsqueeze(0), running_mean, running_var, options).squeeze(0); });
}

void GroupNorm::create(std::int64_t num_groups, std::int64_t num_channels, double eps, bool affine, bool has_bias) {
  if (num_groups < 1 || num_channels % num_groups != 0)
    fail("GroupNorm: {} channels cannot be cut into {} groups", num_channels, num_groups);
  groups_ = num_groups;
  eps_ = eps;
  if (affine) weight = new_parameter("GroupNorm", {num_channels});
  if (affine && has_bias) bias = new_parameter("GroupNorm", {num_channels});
}

void GroupNorm::reset_parameters() const {
  fill_if_defined(weight, 1);
  fill_if_defined(bias, 0);
}

Tensor GroupNorm::forward(const Tensor& x) const { return group_norm(x, groups_, weight, bias, eps_); }

}  // namespace warmfuse::nn::definitions
