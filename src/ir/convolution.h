#pragma once

#include <cstdint>
#include <span>

#include "ir/batching.h"
#include "ir/builder.h"

// A convolution relates three values, with one to three spatial axes, and G groups of channels:
//
//   image [N, sizes..., C]      weight [O, C / G, kernel...]      output [N, sizes..., O]
//
// Each of the three ops computes one of them from the other two, as the derivative by it of
//
//   the sum of output[n, p, o] * weight[o, c, k] * image[n, p * stride + k * dilation - padding, c of o's group]
//
// over all indices that are inside the image. The node states its own shape, so the padding after an image may be any.
// A back end may multiply by zeros for the terms that are outside, so that a factor that is not finite gives NaN there.
// The dtypes are a Matmul's.
namespace warmfuse::ir {

struct ConvolutionSizes {
  Shape image;
  Shape weight;
  Shape output;
  attr::Window window;

  /// Of a node whose operands have the shapes `a` and `b`.
  static ConvolutionSizes of(const Node& node, const Shape& a, const Shape& b);
  static ConvolutionSizes of(const Program& program, const Node& node);

  bool is_valid() const;
  int axes() const { return image.size() - 2; }
  Shape kernel() const { return weight.erased(0).erased(0); }
  /// The elements of the kernel.
  std::int64_t taps() const { return weight.product(2, weight.size()); }
  std::int64_t group_inputs() const { return weight[1]; }
  std::int64_t group_outputs() const { return weight[0] / window.groups; }
  std::int64_t multiply_adds() const { return output.numel() * group_inputs() * taps(); }
  /// Where along `axis` of the image a tap of the kernel lies, for one position of the output.
  std::int64_t position(int axis, std::int64_t at, std::int64_t tap) const {
    return (at * window.stride.at(axis)) + (tap * window.dilation.at(axis)) - window.padding.at(axis);
  }
};

/// Whether groups with so many channels, in and out, lie evenly in the lanes of a vector.
constexpr bool fits_lanes(std::int64_t channels) { return channels > 0 && 8 % channels == 0; }

/// The spatial sizes of a channels-last shape.
inline Shape pixels_of(const Shape& shape) { return shape.erased(shape.size() - 1).erased(0); }
/// The orders that permute [N, C, sizes...] to [N, sizes..., C], and back.
Shape channels_last_order(int rank);
Shape channels_first_order(int rank);

/// One of the three ops. The result of 16-bit operands is float32.
Value wide_convolution(Op op, Value a, Value b, const Shape& shape, const attr::Window& window);
Value convolution_derivative(Value result, std::size_t operand, Value grad);
Value batch_convolution(const Node& node, std::span<const BatchOperand> operands, std::int64_t size);

/// What the kernel covers at each position of the output, as [N, positions, taps, C]. It has no constants but 0, so its
/// kernels serve all sizes.
Value patches_of(Value image, const ConvolutionSizes& sizes);
/// The derivative of that: an image to which each of the patches is added.
Value sum_of_patches(Value patches, const ConvolutionSizes& sizes);

}  // namespace warmfuse::ir
