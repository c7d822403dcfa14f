#include "warmfuse/nn/init.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/ops/common.h"
#include "runtime/ops/draws.h"
#include "warmfuse/autograd.h"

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

double kaiming_stddev(std::string_view op, const Tensor& weight, double a) {
  return std::sqrt(2 / (1 + a * a) / fan(op, weight, 1));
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

void kaiming_uniform_(const Tensor& tensor, double a) {
  centred_uniform("kaiming_uniform_", tensor, kaiming_stddev("kaiming_uniform_", tensor, a));
}

void kaiming_normal_(const Tensor& tensor, double a) {
  fill_normally("kaiming_normal_", tensor, 0, kaiming_stddev("kaiming_normal_", tensor, a));
}

}  // namespace warmfuse::nn::init
