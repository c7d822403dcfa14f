#pragma once

#include <cstdint>

#include "warmfuse/detail/op_layer.h"
#include "warmfuse/ops/activation.h"
#include "warmfuse/ops/functional.h"

#pragma GCC visibility push(default)

// The activations and dropouts beyond those of layers.h.
namespace warmfuse::nn {

/// `hardsigmoid` as a module.
class Hardsigmoid : public detail::OpLayer<hardsigmoid> {};
/// `hardswish` as a module.
class Hardswish : public detail::OpLayer<hardswish> {};
/// `logsigmoid` as a module.
class LogSigmoid : public detail::OpLayer<logsigmoid> {};
/// `mish` as a module.
class Mish : public detail::OpLayer<mish> {};
/// `relu6` as a module.
class ReLU6 : public detail::OpLayer<relu6> {};
/// `selu` as a module.
class SELU : public detail::OpLayer<selu> {};
/// `softsign` as a module.
class Softsign : public detail::OpLayer<softsign> {};
/// `tanhshrink` as a module.
class Tanhshrink : public detail::OpLayer<tanhshrink> {};

/// `celu` as a module.
class CELU : public detail::OpLayer<celu, double> {
 public:
  explicit CELU(double alpha = 1) : OpLayer(alpha) {}
};

/// `elu` as a module.
class ELU : public detail::OpLayer<elu, double> {
 public:
  explicit ELU(double alpha = 1) : OpLayer(alpha) {}
};

/// `glu` as a module.
class GLU : public detail::OpLayer<glu, std::int64_t> {
 public:
  explicit GLU(std::int64_t dim = -1) : OpLayer(dim) {}
};

/// `hardshrink` as a module.
class Hardshrink : public detail::OpLayer<hardshrink, double> {
 public:
  explicit Hardshrink(double lambd = 0.5) : OpLayer(lambd) {}
};

/// `softshrink` as a module.
class Softshrink : public detail::OpLayer<softshrink, double> {
 public:
  explicit Softshrink(double lambd = 0.5) : OpLayer(lambd) {}
};

/// `hardtanh` as a module.
class Hardtanh : public detail::OpLayer<hardtanh, double, double> {
 public:
  explicit Hardtanh(double min_val = -1, double max_val = 1) : OpLayer(min_val, max_val) {}
};

/// `leaky_relu` as a module.
class LeakyReLU : public detail::OpLayer<leaky_relu, double> {
 public:
  explicit LeakyReLU(double negative_slope = 0.01) : OpLayer(negative_slope) {}
};

/// `softplus` as a module.
class Softplus : public detail::OpLayer<softplus, double, double> {
 public:
  explicit Softplus(double beta = 1, double limit = 20) : OpLayer(beta, limit) {}
};

/// `threshold` as a module.
class Threshold : public detail::OpLayer<threshold, double, double> {
 public:
  Threshold(double limit, double value) : OpLayer(limit, value) {}
};

/// `softmax` as a module.
class Softmax : public detail::OpLayer<softmax, std::int64_t> {
 public:
  explicit Softmax(std::int64_t dim) : OpLayer(dim) {}
};

/// `softmin` as a module.
class Softmin : public detail::OpLayer<softmin, std::int64_t> {
 public:
  explicit Softmin(std::int64_t dim) : OpLayer(dim) {}
};

/// `log_softmax` as a module.
class LogSoftmax : public detail::OpLayer<log_softmax, std::int64_t> {
 public:
  explicit LogSoftmax(std::int64_t dim) : OpLayer(dim) {}
};

/// `softmax` over the channels of [N, C, H, W] or [C, H, W].
class Softmax2d : public detail::OpLayer<softmax, std::int64_t> {
 public:
  Softmax2d() : OpLayer(-3) {}
};

/// `rrelu` as a module.
class RReLU : public detail::TrainingOpLayer<rrelu, double, double> {
 public:
  explicit RReLU(double lower = 1.0 / 8, double upper = 1.0 / 3) : TrainingOpLayer(lower, upper) {}
};

/// `dropout1d` as a module.
class Dropout1d : public detail::TrainingOpLayer<dropout1d, double> {
 public:
  explicit Dropout1d(double p = 0.5) : TrainingOpLayer(p) {}
};

/// `dropout2d` as a module.
class Dropout2d : public detail::TrainingOpLayer<dropout2d, double> {
 public:
  explicit Dropout2d(double p = 0.5) : TrainingOpLayer(p) {}
};

/// `dropout3d` as a module.
class Dropout3d : public detail::TrainingOpLayer<dropout3d, double> {
 public:
  explicit Dropout3d(double p = 0.5) : TrainingOpLayer(p) {}
};

/// `alpha_dropout` as a module.
class AlphaDropout : public detail::TrainingOpLayer<alpha_dropout, double> {
 public:
  explicit AlphaDropout(double p = 0.5) : TrainingOpLayer(p) {}
};

/// `feature_alpha_dropout` as a module.
class FeatureAlphaDropout : public detail::TrainingOpLayer<feature_alpha_dropout, double> {
 public:
  explicit FeatureAlphaDropout(double p = 0.5) : TrainingOpLayer(p) {}
};

}  // namespace warmfuse::nn

#pragma GCC visibility pop
