#include "warmfuse/nn/init.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/ops/common.h"
#include "runtime/ops/draws.h"
#include "support/text.h"
#include "warmfuse/autograd.h"
#include "warmfuse/ops.h"
#include "warmfuse/random.h"
#include "warmfuse/scan.h"

namespace warmfuse::nn::init {

using namespace ops;

namespace {

void centred_uniform(std::string_view op, const Tensor& tensor, double stddev) {
  const double bound = std::numbers::sqrt3 * stddev;
  fill_uniformly(op, tensor, -bound, bound);
}

/// The connections per unit of `axis`: 1 gives the fan in, and 0 the fan out.
double fan(std::string_view op, const Tensor& weight, int axis) {
  const Shape& shape = shape_of(op, weight);
  if (shape.size() < 2) fail("{}: needs at least 2 dimensions, got {}", op, shape);
  return static_cast<double>(std::max<std::int64_t>(shape[axis] * shape.product(2, shape.size()), 1));
}

double xavier_stddev(std::string_view op, const Tensor& weight, double gain) {
  return gain * std::sqrt(2 / (fan(op, weight, 0) + fan(op, weight, 1)));
}

double kaiming_stddev(std::string_view op, const Tensor& weight, double a, FanMode mode,
                      std::string_view nonlinearity) {
  const double gain = calculate_gain(nonlinearity, a);
  return gain / std::sqrt(fan(op, weight, mode == FanMode::FanIn ? 1 : 0));
}

void overwrite(const Tensor& tensor, FunctionRef<Tensor()> values) {
  const GradMode guard = no_grad();
  const DeviceScope beside(tensor.device());
  runtime::with_recording([&] { tensor.copy_(values()); });
}

const Shape& matrix_shape(std::string_view op, const Tensor& tensor) {
  if (shape_of(op, tensor).size() != 2) fail("{}: needs a matrix, got {}", op, tensor.shape());
  return tensor.shape();
}

/// A uniformly drawn matrix of orthonormal columns: the Q of a normal matrix, made from its Householder reflections.
Tensor orthonormal_columns(std::int64_t rows, std::int64_t columns) {
  const Tensor diagonal = eye(columns, rows, DType::Float64);
  const Tensor draws = triu(randn({columns, rows}, DType::Float64));
  const Tensor signs = where(draws < 0, -diagonal, diagonal);
  const Tensor normals = normalize(draws + signs * norm(draws, 2, 1, true));
  const auto reflect = [](const Tensor& q, const Tensor& normal) {
    const Tensor column = normal.unsqueeze(1);
    return std::pair(q - 2 * column * sum(column * q, 0, true), std::tuple());
  };
  return scan(reflect, -signs.t(), normals, {.reverse = true}).first;
}

}  // namespace

void constant_(const Tensor& tensor, Scalar value) {
  const GradMode guard = no_grad();
  tensor.fill_(value);
}

void zeros_(const Tensor& tensor) { constant_(tensor, 0); }

void ones_(const Tensor& tensor) { constant_(tensor, 1); }

void uniform_(const Tensor& tensor, double low, double high) { fill_uniformly("uniform_", tensor, low, high); }

void normal_(const Tensor& tensor, double mean, double stddev) { fill_normally("normal_", tensor, mean, stddev); }

void xavier_uniform_(const Tensor& tensor, double gain) {
  centred_uniform("xavier_uniform_", tensor, xavier_stddev("xavier_uniform_", tensor, gain));
}

void xavier_normal_(const Tensor& tensor, double gain) {
  fill_normally("xavier_normal_", tensor, 0, xavier_stddev("xavier_normal_", tensor, gain));
}

void trunc_normal_(const Tensor& tensor, double mean, double stddev, double low, double high) {
  constexpr std::string_view op = "trunc_normal_";
  if (!(stddev > 0) || !(low <= high) || !std::isfinite(mean + stddev) || low == infinity || high == -infinity)
    fail("{}: cannot draw from {} to {} with mean {} and standard deviation {}", op, low, high, mean, stddev);
  const Shape shape = shape_of(op, tensor);
  if (!is_floating(tensor.dtype())) fail("{}: needs a floating-point tensor, got {}{}", op, tensor.dtype(), shape);
  const double from = (low - mean) / stddev;
  const double to = (high - mean) / stddev;
  const bool is_likely = std::erf(to / std::numbers::sqrt2) - std::erf(from / std::numbers::sqrt2) > 0.5;
  // An unlikely range is drawn from evenly, as far out as the density is e^-20 of its peak, and then thinned.
  const double peak = std::clamp(0.0, from, to);
  const double reach = 40 / (std::hypot(peak, std::sqrt(40.0)) + std::abs(peak));
  const double first = std::max(from - peak, -reach);
  const double width = std::min(to - peak, reach) - first;
  if (!std::isfinite(peak)) fail("{}: {} to {} is too far from the mean {}", op, low, high, mean);

  const GradMode guard = no_grad();
  const DeviceScope beside(tensor.device());
  const DType dtype = is_likely ? widened(tensor.dtype()) : DType::Float64;
  const Tensor pending = ones(shape, DType::Bool);
  while (any(pending).item<bool>()) {
    runtime::with_recording([&] {
      const Tensor x = is_likely ? randn(shape, dtype) : rand(shape, dtype) * width + first;
      const Tensor fits = is_likely ? (x >= from) & (x <= to) : log(rand(shape, dtype)) <= x * (x + 2 * peak) / -2;
      const Tensor values = clamp(x * stddev + (is_likely ? mean : mean + peak * stddev), low, high);
      tensor.copy_(where(pending, values, tensor));
      pending.copy_(pending & ~fits);
    });
  }
}

double calculate_gain(std::string_view nonlinearity, std::optional<double> slope) {
  if (nonlinearity == "tanh") return 5.0 / 3;
  if (nonlinearity == "relu") return std::numbers::sqrt2;
  if (nonlinearity == "leaky_relu") return std::sqrt(2 / (1 + std::pow(slope.value_or(0.01), 2)));
  if (nonlinearity == "selu") return 0.75;
  for (const std::string_view name : {"linear", "sigmoid", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
                                      "conv_transpose2d", "conv_transpose3d"}) {
    if (nonlinearity == name) return 1;
  }
  fail("calculate_gain: there is no gain for \"{}\"", excerpt(nonlinearity));
}

void kaiming_uniform_(const Tensor& tensor, double a, FanMode mode, std::string_view nonlinearity) {
  centred_uniform("kaiming_uniform_", tensor, kaiming_stddev("kaiming_uniform_", tensor, a, mode, nonlinearity));
}

void kaiming_normal_(const Tensor& tensor, double a, FanMode mode, std::string_view nonlinearity) {
  fill_normally("kaiming_normal_", tensor, 0, kaiming_stddev("kaiming_normal_", tensor, a, mode, nonlinearity));
}

void orthogonal_(const Tensor& tensor, double gain) {
  const auto columns = static_cast<std::int64_t>(fan("orthogonal_", tensor, 1));
  if (!is_floating(tensor.dtype())) fail("orthogonal_: needs a floating-point tensor, got {}", tensor.dtype());
  if (tensor.numel() == 0) return;
  overwrite(tensor, [&] {
    const std::int64_t rows = tensor.size(0);
    const Tensor q = orthonormal_columns(std::max(rows, columns), std::min(rows, columns));
    return (rows < columns ? q.t() : q).reshape(tensor.shape()) * gain;
  });
}

void sparse_(const Tensor& tensor, double sparsity, double stddev) {
  const Shape shape = matrix_shape("sparse_", tensor);
  check_probability("sparse_", sparsity);
  fill_normally("sparse_", tensor, 0, stddev);
  const auto zeros = static_cast<std::int64_t>(std::ceil(sparsity * static_cast<double>(shape[0])));
  overwrite(tensor, [&] { return where(argsort(rand(shape, DType::Float64), 0) < zeros, 0, tensor); });
}

void eye_(const Tensor& tensor) {
  const Shape shape = matrix_shape("eye_", tensor);
  overwrite(tensor, [&] { return eye(shape[0], shape[1]); });
}

void dirac_(const Tensor& tensor, std::int64_t groups) {
  const Shape shape = shape_of("dirac_", tensor);
  if (shape.size() < 3 || shape.size() > 5 || groups < 1 || shape[0] % groups != 0)
    fail("dirac_: {} is not the weight of a convolution with {} groups", shape, groups);
  if (shape.numel() == 0) return;
  overwrite(tensor, [&] {
    Tensor centre = repeat(eye(shape[0] / groups, shape[1]), {groups, 1});
    for (int axis = 2; axis < shape.size(); ++axis)
      centre = pad(centre.unsqueeze(-1), {shape[axis] / 2, (shape[axis] - 1) / 2});
    return centre;
  });
}

}  // namespace warmfuse::nn::init
