#pragma once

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
/// Uniform, with mean 0 and standard deviation sqrt(2 / (1 + a * a) / fan in), for a leaky ReLU of negative slope `a`.
void kaiming_uniform_(const Tensor& tensor, double a = 0);
/// Normal, with the same mean and standard deviation.
void kaiming_normal_(const Tensor& tensor, double a = 0);

}  // namespace warmfuse::nn::init

#pragma GCC visibility pop
