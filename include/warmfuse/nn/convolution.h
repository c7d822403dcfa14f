#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/detail/layer.h"
#include "warmfuse/ops/convolution.h"

#pragma GCC visibility push(default)

// The layers of convolutional networks that have tensors. Their parameters are float32, and start as in PyTorch.
namespace warmfuse::nn {

/// For `Conv1d`, `Conv2d` and `Conv3d`.
struct ConvLayerOptions {
  Dims stride = 1;                        ///< As for `conv2d`, as are the next three.
  ConvPadding padding = {};               ///< Numbers, "valid" or "same".
  Dims dilation = 1;                      ///< From one element of the kernel to the next.
  std::int64_t groups = 1;                ///< Sets of channels that do not mix.
  bool bias = true;                       ///< Whether it has one.
  PadMode padding_mode = PadMode::Zeros;  ///< What the padding holds.
};

/// For the transposed convolutions.
struct ConvTransposeLayerOptions {
  Dims stride = 1;          ///< As for `conv_transpose2d`, as are the others.
  Dims padding = 0;         ///< Cut from both sides of the output.
  Dims output_padding = 0;  ///< Added to its end.
  std::int64_t groups = 1;  ///< Sets of channels that do not mix.
  bool bias = true;         ///< Whether it has one.
  Dims dilation = 1;        ///< From one element of the kernel to the next.
};

/// For the batch norms.
struct BatchNormLayerOptions {
  double eps = 1e-5;                     ///< Is added to the variance.
  std::optional<double> momentum = 0.1;  ///< Without one, the running statistics are the mean over all batches.
  bool affine = true;                    ///< Whether it has a weight.
  bool track_running_stats = true;       ///< Otherwise it uses the batch's statistics outside training too.
  bool bias = true;                      ///< Whether it has one, if it has a weight.
};

/// For the instance norms: the same, with other defaults.
struct InstanceNormLayerOptions {
  double eps = 1e-5;                 ///< Is added to the variance.
  double momentum = 0.1;             ///< How far the running statistics move.
  bool affine = false;               ///< Whether it has a weight.
  bool track_running_stats = false;  ///< Whether it keeps statistics, for use outside training.
  bool bias = true;                  ///< Whether it has one, if it has a weight.
};

}  // namespace warmfuse::nn

namespace warmfuse::nn::definitions {

/// What convolutions and transposed ones share.
class ConvBase : public detail::LayerDefinition {
 public:
  /// Draws weight and bias uniformly within 1 / sqrt(fan in) of 0.
  void reset_parameters() const;

  Tensor weight;  ///< [out_channels, in_channels / groups, kernel...]. A transposed one has the channels swapped.
  Tensor bias;    ///< [out_channels], or undefined.

 protected:
  void create_tensors(std::int64_t rows, std::int64_t columns, const Shape& kernel, std::optional<std::int64_t> biases);
  void members(auto& visit) {
    visit.option("stride", stride_);
    visit.option("dilation", dilation_);
    visit.option("groups", groups_);
    visit.parameter("weight", weight);
    visit.parameter("bias", bias);
  }

  Dims stride_;
  Dims dilation_;
  std::int64_t groups_ = 1;
};

/// The members of `nn::Conv1d`, `nn::Conv2d` and `nn::Conv3d`.
class Conv : public ConvBase {
 public:
  /// From [N, in_channels, sizes...] to [N, out_channels, sizes...]. The N may be left out.
  Tensor forward(const Tensor& x) const;

 protected:
  void create(int axes, std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
              const Dims& stride, const ConvPadding& padding, const Dims& dilation, std::int64_t groups, bool has_bias,
              PadMode padding_mode);
  void members(auto& visit) {
    visit.option("padding", padding_);
    visit.option("padding_mode", padding_mode_);
    ConvBase::members(visit);
  }

 private:
  ConvPadding padding_;
  PadMode padding_mode_ = PadMode::Zeros;
};

/// The members of `nn::ConvTranspose1d`, `nn::ConvTranspose2d` and `nn::ConvTranspose3d`.
class ConvTranspose : public ConvBase {
 public:
  /// An `output_size` chooses among the sizes that the stride leaves open, in place of `output_padding`.
  Tensor forward(const Tensor& x, const Dims& output_size = {}) const;

 protected:
  void create(int axes, std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
              const Dims& stride, const Dims& padding, const Dims& output_padding, std::int64_t groups, bool has_bias,
              const Dims& dilation);
  void members(auto& visit) {
    visit.option("padding", padding_);
    visit.option("output_padding", output_padding_);
    ConvBase::members(visit);
  }

 private:
  Shape padding_for(const Shape& input, const Shape& output_size) const;

  Dims padding_;
  Dims output_padding_;
};

/// What batch norms and instance norms share.
class RunningNorm : public detail::LayerDefinition {
 public:
  /// Sets the weight and the running variance to ones, and the rest to zeros.
  void reset_parameters() const;

  Tensor weight;               ///< Undefined without `affine`.
  Tensor bias;                 ///< Undefined without that, or without `bias`.
  Tensor running_mean;         ///< Undefined without `track_running_stats`, as are the next two.
  Tensor running_var;          ///< Of unbiased variances.
  Tensor num_batches_tracked;  ///< int64.

 protected:
  void create(int axes, std::int64_t num_features, double eps, std::optional<double> momentum, bool affine,
              bool track_running_stats, bool has_bias);
  void members(auto& visit) {
    visit.option("_axes", axes_);
    visit.option("eps", eps_);
    visit.option("momentum", momentum_);
    visit.option("track_running_stats", tracks_);
    visit.parameter("weight", weight);
    visit.parameter("bias", bias);
    visit.buffer("running_mean", running_mean);
    visit.buffer("running_var", running_var);
    visit.buffer("num_batches_tracked", num_batches_tracked);
  }

  int axes_ = 0;
  double eps_ = 0;
  std::optional<double> momentum_;
  bool tracks_ = false;
};

/// The members of `nn::BatchNorm1d`, `nn::BatchNorm2d` and `nn::BatchNorm3d`.
class BatchNorm : public RunningNorm {
 public:
  /// Of [N, C, sizes...]. The first also takes [N, C].
  Tensor forward(const Tensor& x) const;
};

/// The members of `nn::InstanceNorm1d`, `nn::InstanceNorm2d` and `nn::InstanceNorm3d`.
class InstanceNorm : public RunningNorm {
 public:
  /// Of [N, C, sizes...]. The N may be left out.
  Tensor forward(const Tensor& x) const;
};

/// The members of `nn::GroupNorm`.
class GroupNorm : public detail::LayerDefinition {
 public:
  /// Of [N, C, ...].
  Tensor forward(const Tensor& x) const;
  /// Sets the weight to ones and the bias to zeros.
  void reset_parameters() const;

  Tensor weight;  ///< Undefined without `affine`.
  Tensor bias;    ///< Undefined without that, or without `has_bias`.

 protected:
  void create(std::int64_t num_groups, std::int64_t num_channels, double eps, bool affine, bool has_bias);
  void members(auto& visit) {
    visit.option("num_groups", groups_);
    visit.option("eps", eps_);
    visit.parameter("weight", weight);
    visit.parameter("bias", bias);
  }

 private:
  std::int64_t groups_ = 1;
  double eps_ = 0;
};

}  // namespace warmfuse::nn::definitions

namespace warmfuse::nn {

/// A convolution along so many axes, with a `weight` and a `bias`.
template <int Axes>
class ConvNd : public detail::Layer<ConvNd<Axes>, definitions::Conv> {
 public:
  ConvNd(std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
         const ConvLayerOptions& options = {}) {
    this->build(Axes, in_channels, out_channels, kernel_size, options.stride, options.padding, options.dilation,
                options.groups, options.bias, options.padding_mode);
  }
};
/// By their names in PyTorch.
/// @{
using Conv1d = ConvNd<1>;
using Conv2d = ConvNd<2>;
using Conv3d = ConvNd<3>;
/// @}

/// A transposed convolution, which enlarges an image by its stride.
template <int Axes>
class ConvTransposeNd : public detail::Layer<ConvTransposeNd<Axes>, definitions::ConvTranspose> {
 public:
  ConvTransposeNd(std::int64_t in_channels, std::int64_t out_channels, const Dims& kernel_size,
                  const ConvTransposeLayerOptions& options = {}) {
    this->build(Axes, in_channels, out_channels, kernel_size, options.stride, options.padding, options.output_padding,
                options.groups, options.bias, options.dilation);
  }
};
/// By their names in PyTorch.
/// @{
using ConvTranspose1d = ConvTransposeNd<1>;
using ConvTranspose2d = ConvTransposeNd<2>;
using ConvTranspose3d = ConvTransposeNd<3>;
/// @}

/// Normalises each channel over the batch in training, and by its running statistics otherwise.
template <int Axes>
class BatchNormNd : public detail::Layer<BatchNormNd<Axes>, definitions::BatchNorm> {
 public:
  explicit BatchNormNd(std::int64_t num_features, const BatchNormLayerOptions& options = {}) {
    this->build(Axes, num_features, options.eps, options.momentum, options.affine, options.track_running_stats,
                options.bias);
  }
};
/// By their names in PyTorch.
/// @{
using BatchNorm1d = BatchNormNd<1>;
using BatchNorm2d = BatchNormNd<2>;
using BatchNorm3d = BatchNormNd<3>;
/// @}

/// Normalises each channel of each image.
template <int Axes>
class InstanceNormNd : public detail::Layer<InstanceNormNd<Axes>, definitions::InstanceNorm> {
 public:
  explicit InstanceNormNd(std::int64_t num_features, const InstanceNormLayerOptions& options = {}) {
    this->build(Axes, num_features, options.eps, options.momentum, options.affine, options.track_running_stats,
                options.bias);
  }
};
/// By their names in PyTorch.
/// @{
using InstanceNorm1d = InstanceNormNd<1>;
using InstanceNorm2d = InstanceNormNd<2>;
using InstanceNorm3d = InstanceNormNd<3>;
/// @}

/// Normalises each group of channels of each image.
class GroupNorm : public detail::Layer<GroupNorm, definitions::GroupNorm> {
 public:
  GroupNorm(std::int64_t num_groups, std::int64_t num_channels, double eps = 1e-5, bool affine = true,
            bool has_bias = true) {
    build(num_groups, num_channels, eps, affine, has_bias);
  }
};

}  // namespace warmfuse::nn

#pragma GCC visibility pop
