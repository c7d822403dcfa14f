#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Each function overwrites a tensor in place, with gradients off. The fans are those of a weight of [out, in, ...].
namespace warmfuse::nn::init {

/// One value throughout.
void constant_(const Tensor& tensor, Scalar value);
/// Zeros throughout.
void zeros_(const Tensor& tensor);
/// Ones throughout.
void ones_(const Tensor& tensor);
/// Uniform on [low, high), with both rounded to the tensor's dtype.
void uniform_(const Tensor& tensor, double low = 0, double high = 1);
/// Normal, with this mean and standard deviation.
void normal_(const Tensor& tensor, double mean = 0, double stddev = 1);
/// Uniform, with mean 0 and standard deviation gain * sqrt(2 / (fan in + fan out)).
void xavier_uniform_(const Tensor& tensor, double gain = 1);
/// Normal, with the same mean and standard deviation.
void xavier_normal_(const Tensor& tensor, double gain = 1);
/// Normal, but drawn again wherever it falls outside [low, high]. It reads whether any does.
void trunc_normal_(const Tensor& tensor, double mean = 0, double stddev = 1, double low = -2, double high = 2);

/// The factor on a weight that makes up for the activation after it, which has PyTorch's name, such as "relu", "tanh"
/// or "linear". `slope` is for "leaky_relu", and by default 0.01.
double calculate_gain(std::string_view nonlinearity, std::optional<double> slope = {});
/// Whether to keep the variance of the forward pass, or of the backward one.
enum class FanMode : std::uint8_t { FanIn, FanOut };
/// Uniform, with mean 0 and standard deviation calculate_gain(nonlinearity, a) / sqrt(fan).
void kaiming_uniform_(const Tensor& tensor, double a = 0, FanMode mode = FanMode::FanIn,
                      std::string_view nonlinearity = "leaky_relu");
/// Normal, with the same mean and standard deviation.
void kaiming_normal_(const Tensor& tensor, double a = 0, FanMode mode = FanMode::FanIn,
                     std::string_view nonlinearity = "leaky_relu");

/// `gain` times a random matrix whose rows or columns are orthonormal. The later dimensions count as one.
void orthogonal_(const Tensor& tensor, double gain = 1);
/// A normal matrix, in each column of which the share `sparsity` is zero.
void sparse_(const Tensor& tensor, double sparsity, double stddev = 0.01);
/// The identity matrix.
void eye_(const Tensor& tensor);
/// The weight of a convolution that passes its channels on as they are.
void dirac_(const Tensor& tensor, std::int64_t groups = 1);

}  // namespace warmfuse::nn::init

#pragma GCC visibility pop
