#pragma once

#include <cstdint>
#include <type_traits>

#include "warmfuse/nn/module.h"
#include "warmfuse/ops/convolution.h"
#include "warmfuse/ops/pooling.h"

#pragma GCC visibility push(default)

// Pooling and the other layers on images that hold only options. Each calls the op of its name.
namespace warmfuse::nn {

/// Calls an op with a size and options, such as `MaxPool2d(3, {.stride = 2})`.
template <class Options, Tensor (*Function)(const Tensor&, const Dims&, const Options&)>
class Windowed : public ModuleOf<Windowed<Options, Function>> {
 public:
  explicit Windowed(const Dims& kernel_size, const Options& options = {})
      : kernel_size_(kernel_size), options_(options) {}
  Tensor forward(const Tensor& x) const { return Function(x, kernel_size_, options_); }  ///< The op.

 private:
  Dims kernel_size_;
  Options options_;
};
/// By their names in PyTorch.
/// @{
using MaxPool1d = Windowed<MaxPoolOptions, max_pool1d>;
using MaxPool2d = Windowed<MaxPoolOptions, max_pool2d>;
using MaxPool3d = Windowed<MaxPoolOptions, max_pool3d>;
using AvgPool1d = Windowed<AvgPoolOptions, avg_pool1d>;
using AvgPool2d = Windowed<AvgPoolOptions, avg_pool2d>;
using AvgPool3d = Windowed<AvgPoolOptions, avg_pool3d>;
using Unfold = Windowed<FoldOptions, unfold>;
/// @}

/// Calls an op with one argument, such as `AdaptiveAvgPool2d(1)` or `Upsample({.scale_factor = {2}})`.
template <class Argument, Tensor (*Function)(const Tensor&, Argument)>
class Resized : public ModuleOf<Resized<Argument, Function>> {
 public:
  explicit Resized(Argument argument) : argument_(argument) {}
  Tensor forward(const Tensor& x) const { return Function(x, argument_); }  ///< The op.

 private:
  std::decay_t<Argument> argument_;
};
/// By their names in PyTorch.
/// @{
using AdaptiveAvgPool1d = Resized<const Dims&, adaptive_avg_pool1d>;
using AdaptiveAvgPool2d = Resized<const Dims&, adaptive_avg_pool2d>;
using AdaptiveAvgPool3d = Resized<const Dims&, adaptive_avg_pool3d>;
using AdaptiveMaxPool1d = Resized<const Dims&, adaptive_max_pool1d>;
using AdaptiveMaxPool2d = Resized<const Dims&, adaptive_max_pool2d>;
using AdaptiveMaxPool3d = Resized<const Dims&, adaptive_max_pool3d>;
using PixelShuffle = Resized<std::int64_t, pixel_shuffle>;
using PixelUnshuffle = Resized<std::int64_t, pixel_unshuffle>;
using Upsample = Resized<const InterpolateOptions&, interpolate>;
/// @}

}  // namespace warmfuse::nn

#pragma GCC visibility pop
