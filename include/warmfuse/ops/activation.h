#pragma once

#include <cstdint>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// The activations and dropouts beyond the common ones of functional.h. Each takes a floating-point tensor.
namespace warmfuse {

/// Limits `x` to [min_val, max_val].
Tensor hardtanh(const Tensor& x, double min_val = -1, double max_val = 1);
/// Limits it to [0, 6].
Tensor relu6(const Tensor& x);
/// relu6(x + 3) / 6.
Tensor hardsigmoid(const Tensor& x);
/// x * hardsigmoid(x).
Tensor hardswish(const Tensor& x);
/// 0 within `lambd` of 0, else x.
Tensor hardshrink(const Tensor& x, double lambd = 0.5);
/// x, moved towards 0 by at most `lambd`.
Tensor softshrink(const Tensor& x, double lambd = 0.5);
/// x / (1 + |x|).
Tensor softsign(const Tensor& x);
/// x - tanh(x).
Tensor tanhshrink(const Tensor& x);
/// x * tanh(softplus(x)).
Tensor mish(const Tensor& x);
/// x if positive, else `alpha` * (exp(x / alpha) - 1).
Tensor celu(const Tensor& x, double alpha = 1);
/// `elu`, with the constants that keep a mean of 0 and a variance of 1.
Tensor selu(const Tensor& x);
/// x if it is above `limit`, else `value`.
Tensor threshold(const Tensor& x, double limit, double value);
/// The first half of `dim` times the sigmoid of the second.
Tensor glu(const Tensor& x, std::int64_t dim = -1);
/// `leaky_relu` whose slope is `weight`: one number, or one for each position of dimension 1.
Tensor prelu(const Tensor& x, const Tensor& weight);
/// `leaky_relu` whose slopes are drawn from [lower, upper) in training, and are otherwise the mean of those.
Tensor rrelu(const Tensor& x, double lower = 1.0 / 8, double upper = 1.0 / 3, bool training = false);
/// `softmax` of -x.
Tensor softmin(const Tensor& x, std::int64_t dim);

/// `dropout` of whole channels, for [N, C, L] or [C, L].
Tensor dropout1d(const Tensor& x, double p = 0.5, bool training = true);
/// The same for [N, C, ...].
Tensor dropout2d(const Tensor& x, double p = 0.5, bool training = true);
/// The same for [N, C, D, H, W] or [C, D, H, W].
Tensor dropout3d(const Tensor& x, double p = 0.5, bool training = true);
/// The dropout for `selu`, which keeps a mean of 0 and a variance of 1.
Tensor alpha_dropout(const Tensor& x, double p = 0.5, bool training = false);
/// The same of whole channels, for [N, C, ...].
Tensor feature_alpha_dropout(const Tensor& x, double p = 0.5, bool training = false);

}  // namespace warmfuse

#pragma GCC visibility pop
