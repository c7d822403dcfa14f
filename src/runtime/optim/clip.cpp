#include <algorithm>
#include <cmath>

#include "runtime/ops/common.h"
#include "warmfuse/autograd.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

using namespace ops;

namespace {

/// A gradient, and its value in at least float32.
struct Gradient {
  Tensor tensor;
  Value value;
};

std::vector<Gradient> gradients_of(std::string_view op, const Tensors& parameters) {
  std::vector<Gradient> gradients;
  gradients.reserve(parameters.size());
  for (const Tensor& parameter : parameters) {
    if (!parameter.defined()) fail("{}: a parameter is undefined", op);
    const Tensor grad = parameter.grad();
    if (grad.defined() && grad.numel() > 0) gradients.push_back({.tensor = grad, .value = widen(value_of(op, grad))});
  }
  return gradients;
}

void store(std::string_view op, const Gradient& gradient, Value value) {
  runtime::assign(op, gradient.tensor, cast(value, gradient.tensor.dtype()));
}

/// The norm of all elements together. Each gradient's part joins a chain of 0-d operations.
Value joint_norm(const std::vector<Gradient>& gradients, double p) {
  DType dtype = DType::Float32;
  for (const Gradient& gradient : gradients) dtype = promote_types(dtype, gradient.value.dtype());
  const bool largest = std::isinf(p);
  Value total = builder().constant(0, dtype, {});
  for (const Gradient& gradient : gradients) {
    const Value magnitude = p == 2 ? gradient.value : call(Op::Abs, gradient.value);
    if (largest) {
      const Value part = reduce(Op::Max, reshape(magnitude, {gradient.tensor.numel()}), {0});
      total = call(Op::Maximum, total, cast(reshape(part, {}), dtype));
    } else {
      total = total + cast(sum_all(real_power(magnitude, p)), dtype);
    }
  }
  return largest ? total : real_power(total, 1 / p);
}

}  // namespace

Tensor clip_grad_norm_(const Tensors& parameters, double max_norm, double norm_type) {
  constexpr std::string_view op = "clip_grad_norm_";
  if (!(max_norm >= 0)) fail("{}: max_norm {} must not be negative", op, max_norm);
  if (!(norm_type > 0)) fail("{}: norm_type {} must be positive", op, norm_type);
  const GradMode guard = no_grad();
  const runtime::OriginScope origin(ir::Role::Optimizer);
  return compute([&] {
    const std::vector<Gradient> gradients = gradients_of(op, parameters);
    const Value norm = joint_norm(gradients, norm_type);
    const Value divisor = norm + 1e-6;
    const Value ratio = scalar_like(norm, max_norm) / divisor;
    const Value factor = call(Op::Minimum, ratio, one_like(ratio));
    for (const Gradient& gradient : gradients) {
      const Value g = gradient.value;
      store(op, gradient, g * broadcast(cast(factor, g.dtype()), g.shape()));
    }
    return norm;
  });
}

void clip_grad_value_(const Tensors& parameters, double clip_value) {
  constexpr std::string_view op = "clip_grad_value_";
  if (!(clip_value >= 0)) fail("{}: clip_value {} must not be negative", op, clip_value);
  const GradMode guard = no_grad();
  const runtime::OriginScope origin(ir::Role::Optimizer);
  runtime::with_recording([&] {
    for (const Gradient& gradient : gradients_of(op, parameters)) {
      const Value limit = scalar_like(gradient.value, clip_value);
      store(op, gradient, call(Op::Minimum, call(Op::Maximum, gradient.value, -limit), limit));
    }
  });
}

}  // namespace warmfuse::optim
