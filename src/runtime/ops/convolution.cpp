#include "ir/convolution.h"

#include <algorithm>

#include "runtime/ops/images.h"
#include "runtime/ops/indices.h"
#include "warmfuse/ops/convolution.h"

namespace warmfuse {

using namespace ops;

namespace {

/// The kernel's sizes, once the weight is known to fit the images. `inputs` is its dimension that they must match.
Shape checked_kernel(const ImageBatch& images, Value weight, std::int64_t groups, int inputs) {
  const Shape shape = weight.shape();
  const std::string_view op = images.op;
  if (weight.dtype() != images.value.dtype())
    fail("{}: the input is {} and the weight {}: needs one dtype", op, images.value.dtype(), weight.dtype());
  if (shape.size() != images.axes + 2) fail("{}: the weight {} must have {} dimensions", op, shape, images.axes + 2);
  if (groups < 1 || shape[0] % groups != 0)
    fail("{}: the weight {} cannot be cut into {} groups along its first dimension", op, shape, groups);
  const std::int64_t channels = images.channels();
  if (inputs == 0 ? channels != shape[0] : channels % groups != 0 || channels / groups != shape[1]) {
    fail("{}: the input {} has {} channels, which does not fit the weight {} with groups={}", op, images.given,
         channels, shape, groups);
  }
  if (images.count() * channels > 0) images.require_pixels();
  return images.per_axis("the kernel", shape.erased(0).erased(0), 1);
}

/// How often a kernel fits along each axis.
Shape sliding_counts(const ImageBatch& images, const Shape& sizes, const Shape& kernel,
                     const ir::attr::Window& window) {
  Shape counts;
  for (int axis = 0; axis < sizes.size(); ++axis) {
    const std::int64_t room =
        sizes[axis] + (std::int64_t{2} * window.padding.at(axis)) - (window.dilation.at(axis) * (kernel[axis] - 1)) - 1;
    if (room < 0) fail("{}: the kernel {} does not fit into the padded image of {}", images.op, kernel, sizes);
    counts.push_back((room / window.stride.at(axis)) + 1);
  }
  return counts;
}

Tensor convolved(const ImageBatch& images, Op op, Value weight, const Tensor& bias, const Shape& shape,
                 const ir::attr::Window& window) {
  const Value product = wide_convolution(op, images.channels_last(), weight, shape, window);
  Value result = permute(product, ir::channels_first_order(shape.size()));
  if (bias.defined()) {
    const Value b = value_of(images.op, autocast_down(bias));
    if (b.dtype() != weight.dtype() || b.shape() != Shape{shape.back()})
      fail("{}: the bias is {}{}, and must be {}[{}]", images.op, b.dtype(), b.shape(), weight.dtype(), shape.back());
    result = result + spread(widen(b), result.shape(), 1);
  }
  return images.first_result(cast(result, weight.dtype()));
}

Tensor convolve(std::string_view op, int axes, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const ConvOptions& options) {
  return record([&] {
    const ImageBatch images(op, axes, floating_value(op, autocast_down(x)));
    const Value w = value_of(op, autocast_down(weight));
    const Shape kernel = checked_kernel(images, w, options.groups, 1);
    const Shape stride = images.per_axis("stride", options.stride, 1);
    const Shape dilation = images.per_axis("dilation", options.dilation, 1);
    const Shape padding = padding_before(op, options.padding, kernel, stride, dilation);
    const ir::attr::Window window = window_of(op, stride, dilation, padding, options.groups);
    const Shape counts =
        options.padding.name == "same" ? images.sizes() : sliding_counts(images, images.sizes(), kernel, window);
    return convolved(images, Op::Convolution, w, bias, images.last_shape(counts, w.shape()[0]), window);
  });
}

Tensor convolve_transposed(std::string_view op, int axes, const Tensor& x, const Tensor& weight, const Tensor& bias,
                           const ConvTransposeOptions& options) {
  return record([&] {
    const ImageBatch images(op, axes, floating_value(op, autocast_down(x)));
    const Value w = value_of(op, autocast_down(weight));
    const Shape kernel = checked_kernel(images, w, options.groups, 0);
    const Shape stride = images.per_axis("stride", options.stride, 1);
    const Shape dilation = images.per_axis("dilation", options.dilation, 1);
    const Shape padding = images.per_axis("padding", options.padding, 0);
    const Shape extra = images.per_axis("output_padding", options.output_padding, 0);
    Shape sizes = images.sizes();
    for (int axis = 0; axis < axes; ++axis) {
      if (extra[axis] >= std::max(stride[axis], dilation[axis]))
        fail("{}: output_padding {} must be less than the stride {} or the dilation {}", op, extra, stride, dilation);
      check_shape(op, {sizes[axis], stride[axis]});
      sizes[axis] = ((sizes[axis] - 1) * stride[axis]) - (2 * padding[axis]) + (dilation[axis] * (kernel[axis] - 1)) +
                    extra[axis] + 1;
      if (sizes[axis] < 1) fail("{}: the padding {} leaves nothing of the output for {}", op, padding, images.given);
    }
    const ir::attr::Window window = window_of(op, stride, dilation, padding, options.groups);
    check_shape(op, {w.shape()[1], options.groups});
    return convolved(images, Op::ConvolutionImage, w, bias, images.last_shape(sizes, w.shape()[1] * options.groups),
                     window);
  });
}

/// The convolution whose patches `unfold` gives, of images with these sizes and channels.
ir::ConvolutionSizes patch_sizes(const ImageBatch& images, const Shape& sizes, std::int64_t channels,
                                 const Dims& kernel_size, const FoldOptions& options) {
  const auto each = [&](std::string_view what, const Dims& values, std::int64_t least) {
    return per_axis(images.op, what, values, 2, least);
  };
  const Shape kernel = each("kernel_size", kernel_size, 1);
  const ir::attr::Window window =
      window_of(images.op, each("stride", options.stride, 1), each("dilation", options.dilation, 1),
                each("padding", options.padding, 0), 1);
  const Shape counts = sliding_counts(images, sizes, kernel, window);
  check_shape(images.op, {images.count(), channels, counts[0], counts[1], kernel[0], kernel[1]});
  return {.image = images.last_shape(sizes, channels),
          .weight = {1, channels, kernel[0], kernel[1]},
          .output = images.last_shape(counts, 1),
          .window = window};
}

}  // namespace

Shape ops::padding_before(std::string_view op, const ConvPadding& padding, const Shape& kernel, const Shape& stride,
                          const Shape& dilation) {
  if (!padding.name) return per_axis(op, "padding", padding.widths, kernel.size(), 0);
  Shape widths = Shape::filled(kernel.size(), 0);
  if (padding.name == "valid") return widths;
  if (padding.name != "same") fail(R"({}: padding is "{}", and must be "valid", "same" or numbers)", op, *padding.name);
  if (std::ranges::max(stride) > 1) fail(R"({}: the padding "same" needs a stride of 1, not {})", op, stride);
  for (int axis = 0; axis < kernel.size(); ++axis) widths[axis] = dilation[axis] * (kernel[axis] - 1) / 2;
  return per_axis(op, "padding", widths, kernel.size(), 0);
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve("conv1d", 1, x, weight, bias, options);
}
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve("conv2d", 2, x, weight, bias, options);
}
Tensor conv3d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve("conv3d", 3, x, weight, bias, options);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose1d", 1, x, weight, bias, options);
}
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose2d", 2, x, weight, bias, options);
}
Tensor conv_transpose3d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose3d", 3, x, weight, bias, options);
}

Tensor unfold(const Tensor& x, const Dims& kernel_size, const FoldOptions& options) {
  constexpr std::string_view op = "unfold";
  return record([&] {
    const ImageBatch images(op, 2, value_of(op, x));
    images.require_pixels();
    const ir::ConvolutionSizes sizes = patch_sizes(images, images.sizes(), images.channels(), kernel_size, options);
    const Value patches = permute(patches_of(images.channels_last(), sizes), {0, 3, 2, 1});
    return images.first_result(
        reshape(patches, {images.count(), images.channels() * sizes.taps(), patches.shape()[3]}));
  });
}

Tensor fold(const Tensor& x, const Dims& output_size, const Dims& kernel_size, const FoldOptions& options) {
  constexpr std::string_view op = "fold";
  return record([&] {
    const ImageBatch columns(op, 1, value_of(op, x));
    const std::int64_t taps = per_axis(op, "kernel_size", kernel_size, 2, 1).numel();
    const std::int64_t channels = columns.channels() / taps;
    const ir::ConvolutionSizes sizes =
        patch_sizes(columns, per_axis(op, "output_size", output_size, 2, 1), channels, kernel_size, options);
    const std::int64_t count = ir::pixels_of(sizes.output).numel();
    if (columns.channels() % taps != 0 || columns.sizes()[0] != count)
      fail("{}: the input {} must hold {} patches with {} elements for each channel", op, columns.given, count, taps);
    const Value patches = permute(reshape(columns.value, {columns.count(), channels, taps, count}), {0, 3, 2, 1});
    return columns.result(sum_of_patches(patches, sizes));
  });
}

}  // namespace warmfuse
