#include "warmfuse/nn/init.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/ops/common.h"
#include "warmfuse/autograd.h"

namespace warmfuse::nn::init {

using namespace ops;

namespace {

/// Overwrites `tensor` with what `draw` makes for its shape and dtype.
void fill_randomly(std::string_view op, const Tensor& tensor, FunctionRef<Value(const Shape&, DType)> draw) {
  const GradMode guard = no_grad();
  runtime::with_recording([&] {
    const Shape shape = shape_of(op, tensor);
    const DType dtype = tensor.dtype();
    if (!is_floating(dtype)) fail("{}: needs a floating-point tensor, got {}{}", op, dtype, shape);
    runtime::assign(op, tensor, draw(shape, dtype));
  });
}

Value stretch(Value x, double offset, double scale) {
  const Value scaled = x * scalar_like(x, scale);
  return scaled + scalar_like(x, offset);
}

void fill_normally(std::string_view op, const Tensor& tensor, double mean, double stddev) {
  if (!(stddev >= 0)) fail("{}: the standard deviation {} must not be negative", op, stddev);
  fill_randomly(op, tensor, [&](const Shape& shape, DType dtype) {
    return cast(stretch(normal_values(shape, widened(dtype)), mean, stddev), dtype);
  });
}

void fill_uniformly(std::string_view op, const Tensor& tensor, double low, double high) {
  if (low > high || !std::isfinite(high - low)) fail("{}: cannot draw from {} to {}", op, low, high);
  fill_randomly(op, tensor, [&](const Shape& shape, DType dtype) {
    check_finite(op, low, dtype);
    check_finite(op, high, dtype);
    check_finite(op, high - low, widened(dtype));
    const Value drawn = cast(stretch(uniform_values(shape, widened(dtype)), low, high - low), dtype);
    // Rounding can reach `high`. As in PyTorch, that draw goes to `low`, which has only half a share of its own.
    const Value is_below = call(Op::Less, widen(drawn), widen(scalar_like(drawn, high)));
    return select(is_below, drawn, scalar_like(drawn, low));
  });
}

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
